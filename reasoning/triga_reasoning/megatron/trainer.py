"""The Megatron trainer. Engines and checkpoints see only transformers' names and shapes, whatever its layout."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from triga import UserError
from triga.batch import Batch
from triga.config import Config
from triga.device import Compute, Parking
from triga.policy import Policy
from triga.training import ranks, store
from triga.training.updates import Pass, Updates, minding_memory
from triga.weights import Bucket, buckets, check_fit
from triga_envs import Spec
from triga_reasoning.causal_lm import CausalLM
from triga_reasoning.config import CausalLMConfig
from triga_reasoning.megatron import architecture, mapping, sources
from triga_reasoning.megatron.config import MegatronConfig, refusal
from triga_reasoning.megatron.optimizer import MOMENTS, Optimizer, replicas
from triga_reasoning.megatron.scoring import Scorer


def _join(config: Config, trainer: MegatronConfig) -> ranks.Replica:
    """Make Megatron's process groups."""
    try:
        torch.cuda.current_device()
    except (AssertionError, RuntimeError):
        raise UserError(refusal("a trainer with no GPU")) from None
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=trainer.tensor_parallel,
        pipeline_model_parallel_size=trainer.pipeline_parallel,
        context_parallel_size=trainer.context_parallel,
        expert_model_parallel_size=trainer.expert_parallel,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=math.ceil(config.run.timeout_s / 30) + 1,  # longer than the monitor's
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)  # nothing is drawn, but its layers ask for the streams
    first = parallel_state.get_tensor_and_context_parallel_rank() == 0
    data = parallel_state.get_data_parallel_group()
    return ranks.Replica(data.rank(), data.size(), speaks=first and parallel_state.is_pipeline_last_stage())


class MegatronTrainer(Updates):
    """`policy` is hollow. It gives the architecture and the tensors' names, and never runs."""

    def __init__(self, config: Config, policy: Policy, compute: Compute) -> None:
        assert isinstance(policy, CausalLM) and isinstance(config.policy, CausalLMConfig)
        assert isinstance(config.trainer, MegatronConfig)
        trainer, outline = config.trainer, policy.model
        if faults := list(trainer.model_faults(outline.config.to_dict())):
            raise UserError("\n".join(faults))
        super().__init__(config, policy, compute, _join(config, trainer))
        self._pipeline, self._outline = parallel_state.get_pipeline_model_parallel_group(), policy.tensors()
        self._links = mapping.links(outline.config, self._outline, trainer.tensor_parallel, trainer.pipeline_parallel)
        self._mine = [link for link in self._links if link.stage == self._pipeline.rank()]
        build = partial(architecture.build, outline, trainer, self._pipeline.rank(), compute.dtype)
        published = sources.published(config.policy.path)

        self._model = self._marked(build().to(compute.device))
        self._optimizer = Optimizer(self._model, config.optim, offload=trainer.offload_optimizer)
        self._reference = build().to(compute.device).requires_grad_(False) if config.algorithm.kl_coef else None
        for model in self._models():
            self._fill(model, published)
        for layer in self._model.decoder.layers if trainer.gradient_checkpointing else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, early_stop=False)
        self._scorer = Scorer(outline.model.rotary_emb, outline.config.vocab_size, compute.device)
        self._parking = Parking(compute)

    @minding_memory()
    def rehearse(self, spec: Spec) -> None:
        self._run(replace(self._largest(spec), count=self._pipeline.size()))  # as many as the first stage holds
        self._optimizer.clear()

    def warm_up(self, demonstrations: Batch) -> dict[str, float]:
        raise UserError(refusal("warmup.episodes"))

    def weights(self) -> Iterator[Bucket]:
        # Half of the allowance, since a bucket is held twice while it is packed.
        return buckets(self._gathered(), int(self._config.trainer.bucket_mb * 2**19))

    def release(self) -> None:
        self._optimizer.drop_gradients()
        self._compute.release()

    def sleep(self) -> None:
        self._optimizer.drop_gradients()
        held = [tensor for model in self._models() for tensor in (*model.parameters(), *model.buffers())]
        self._parking.park([*held, *self._optimizer.tensors()])

    def wake(self) -> None:
        self._parking.unpark()

    def save(self, folder: Path) -> None:
        """In the torch trainer's format. Each rank writes whole tensors, or its own experts' rows."""
        store.save_part(folder, "policy", self._share("value"))
        state = {f"{name}/{field}": value for field in MOMENTS for name, value in self._share(field).items()}
        for name, tensor in self._outline.items():
            if isinstance(tensor, nn.Parameter) and ranks.rank() == 0:
                state[f"{name}/step"] = torch.tensor(float(self._optimizer.steps))
        store.save_part(folder, "optimizer", state)

    def restore(self, folder: Path, *, resume: bool) -> None:
        pieces = store.load(folder, "policy")
        check_fit(self._outline, store.shapes(pieces), complete=True)
        self._fill(self._model, sources.saved(pieces))
        if resume and (pieces := store.load(folder, "optimizer")):
            self._optimizer.steps = max(int(step) for key, (step, *_) in pieces.items() if key.endswith("/step"))
            for field in MOMENTS:
                for link in filter(self._trains, self._mine):
                    values = link.cut(sources.saved(pieces, f"/{field}"))
                    for parameter, value in zip(link.held(self._model), values, strict=True):
                        self._optimizer.put(parameter, field, value)

    def _run(self, work: Pass, *, reference: bool = False) -> None:
        self._optimizer.hold_gradients()
        self._scorer.run(self._reference if reference else self._model, work)

    def _apply(self, scale: float, *, critic_only: bool) -> Tensor:
        return self._optimizer.step(scale)

    def _models(self) -> list[Any]:
        return [model for model in (self._model, self._reference) if model is not None]

    def _trains(self, link: mapping.Link) -> bool:
        return isinstance(self._outline[next(iter(link.shapes))], nn.Parameter)

    def _marked(self, model: Any) -> Any:
        """Megatron reads from a parameter which ranks add up its gradient, and which count it in the norm."""
        for link in self._mine:
            for tensor in link.held(model):
                vars(tensor).update(allreduce=link.split != "experts", tensor_model_parallel=link.split != "whole")
        return model

    @torch.no_grad()
    def _fill(self, model: Any, read: mapping.Reader) -> None:
        for link in self._mine:
            for tensor, value in zip(link.held(model), link.cut(read), strict=True):
                check_fit({link.name: tensor}, {link.name: value.shape}, complete=True)
                tensor.copy_(value)
                self._optimizer.put(tensor, "value", value)

    def _gathered(self) -> Iterator[tuple[str, Tensor]]:
        """Every tensor on every rank, one after another."""
        device, dtype = self._compute.device, self._compute.dtype
        for link in (link for link in self._links if not link.copy):
            if link.stage == self._pipeline.rank():
                tensors = link.join([tensor.detach() for tensor in link.held(self._model)])
            else:
                kind = dtype if self._trains(link) else torch.float32
                tensors = {name: torch.empty(shape, dtype=kind, device=device) for name, shape in link.shapes.items()}
            while tensors:
                name = next(iter(tensors))
                tensor = tensors.pop(name).contiguous()
                if self._pipeline.size() > 1:
                    dist.broadcast(tensor, group=self._pipeline, group_src=link.stage)
                yield name, tensor

    def _share(self, field: str) -> dict[str, Tensor]:
        """What this rank writes. The ranks that end up with the same tensors share them by size."""
        share: dict[str, Tensor] = {}
        dense = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        groups = {False: dense, True: replicas(expert=True)}
        loads = {experts: [0] * group.size() for experts, group in groups.items()}
        for link in (link for link in self._mine if not link.copy):
            values = link.held(self._model)
            if self._trains(link):
                values = [self._optimizer.get(parameter, field) for parameter in values]
            elif field != "value":
                continue
            tensors = link.join(values, all_experts=False)
            load = loads[link.split == "experts"]
            writer = load.index(min(load))
            load[writer] += sum(tensor.nbytes for tensor in tensors.values())
            if writer == groups[link.split == "experts"].rank():
                share |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        return share
