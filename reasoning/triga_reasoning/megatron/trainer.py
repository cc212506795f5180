"""The Megatron trainer. Engines and checkpoints see only transformers' names and shapes, whatever its layout."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from triga import UserError
from triga.batch import Batch
from triga.compilation.blocks import recompute_first
from triga.config import Config
from triga.device import Compute
from triga.policy import Policy
from triga.training import algorithm, ranks, store
from triga.training.base_trainer import BaseTrainer, Microbatches
from triga.training.dither import Dither
from triga.training.memory.offload import CpuOffloader
from triga.training.protocol import StepResult
from triga.weights import Bucket, buckets, check_fit
from triga_reasoning.config.megatron import MegatronConfig, refusal
from triga_reasoning.config.text import CausalLMConfig
from triga_reasoning.megatron import architecture, mapping, sources
from triga_reasoning.megatron.optimizer import MOMENTS, MegatronOptimizer, replicas
from triga_reasoning.megatron.scoring import Scorer
from triga_reasoning.model.causal_lm import CausalLM

log = logging.getLogger("triga.megatron")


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
    return ranks.Replica(data.rank(), data.size(), is_output_rank=first and parallel_state.is_pipeline_last_stage())


class MegatronTrainer(BaseTrainer):
    """One rank of `trainer=megatron`.

    `policy` is on `meta`. It gives the architecture and the tensors' names, and never runs.
    """

    def __init__(self, config: Config, policy: Policy, compute: Compute) -> None:
        assert isinstance(policy, CausalLM) and isinstance(config.policy, CausalLMConfig)
        assert isinstance(config.trainer, MegatronConfig)
        trainer, outline = config.trainer, policy.model
        if faults := list(trainer.validate_model(outline.config.to_dict())):
            raise UserError("\n".join(faults))
        if trainer.transformer_engine and not architecture.HAS_TRANSFORMER_ENGINE:
            log.warning(
                "Transformer Engine is not installed, so Megatron uses its slower plain layers. Install "
                "transformer-engine[pytorch], or set trainer.transformer_engine=false."
            )
        policy.compiler.enabled = policy.packs_prefixes = False  # Megatron has its own layers, and its rows are padded
        super().__init__(config, policy, compute, _join(config, trainer))
        self._pipeline, self._outline = parallel_state.get_pipeline_model_parallel_group(), policy.tensors()
        self._tensor_mappings = mapping.tensor_mappings(
            outline.config, self._outline, trainer.tensor_parallel, trainer.pipeline_parallel
        )
        self._mine = [
            tensor_mapping for tensor_mapping in self._tensor_mappings if tensor_mapping.stage == self._pipeline.rank()
        ]
        build = partial(architecture.build, outline, trainer, self._pipeline.rank(), compute.dtype)
        published = sources.published(config.policy.path)

        self._model = self._marked(build().to(compute.device))
        self._optimizer = MegatronOptimizer(self._model, config.optim, offload=trainer.offload_optimizer)
        self._reference = build().to(compute.device).requires_grad_(False) if config.algorithm.keeps_reference else None
        self._dither = Dither(config.run.seed)
        self._fill(self._model, self._dithered(published) if compute.dtype == torch.bfloat16 else published)
        self._dither.agree(self._outline)
        if self._reference is not None:
            self._fill(self._reference, published)
        if trainer.gradient_checkpointing:
            self._recompute(len(self._layers()))
        self._scorer = Scorer(outline.model.rotary_emb, outline.config.vocab_size, compute.device)
        self._offloader = CpuOffloader(compute)
        self.algorithm = algorithm.build(config, self)

    def warm_up(self, demonstrations: Batch) -> StepResult:
        raise UserError(refusal("warmup.episodes"))

    def weights(self) -> Iterator[Bucket]:
        return buckets(self._gathered(), self._config.trainer.bucket_bytes)

    def release(self) -> None:
        self._optimizer.drop_gradients()
        self.compute.release()

    def sleep(self) -> None:
        self._optimizer.drop_gradients()
        held = [tensor for model in self._models() for tensor in (*model.parameters(), *model.buffers())]
        self._offloader.offload([*held, *self._optimizer.tensors(), *self.algorithm.state().values()])

    def wake(self) -> None:
        self._offloader.reload()

    def save(self, folder: Path) -> None:
        """Save in the torch trainer's format. Each rank writes whole tensors, or its own experts' rows."""
        store.save_part(folder, "policy", self._share("value"))
        state = {f"{name}/{field}": value for field in MOMENTS for name, value in self._share(field).items()}
        for name, tensor in self._outline.items():
            if isinstance(tensor, nn.Parameter) and ranks.rank() == 0:
                state[f"{name}/step"] = torch.tensor(float(self._optimizer.steps))
        store.save_part(folder, "optimizer", state)
        if (own := self.algorithm.state()) and ranks.rank() == 0:
            store.write(folder / "algorithm.safetensors", own)
        self._dither.save(folder)
        self._save_replay(folder)

    def restore(self, folder: Path, *, resume: bool) -> None:
        pieces = store.load(folder, "policy")
        check_fit(self._outline, store.shapes(pieces), complete=True)
        self._fill(self._model, sources.saved(pieces))
        if resume:
            self._restore_algorithm(folder)
        if resume and (pieces := store.load(folder, "optimizer")):
            self._optimizer.steps = max(int(step) for key, (step, *_) in pieces.items() if key.endswith("/step"))
            for field in MOMENTS:
                for tensor_mapping in filter(self._trains, self._mine):
                    values = tensor_mapping.cut(sources.saved(pieces, f"/{field}"))
                    for parameter, value in zip(tensor_mapping.held(self._model), values, strict=True):
                        self._optimizer.put(parameter, field, value)

    def _run(self, microbatches: Microbatches, *, reference: bool = False) -> None:
        self._optimizer.hold_gradients()
        self._scorer.run(self._reference if reference else self._model, microbatches)

    def _apply(self, scale: float, *, critic_only: bool) -> Tensor:
        if critic_only:  # There is no critic, so nothing trains.
            self._optimizer.clear()
            return torch.zeros((), device=self.compute.device)
        return self._optimizer.step(scale)

    def _layers(self) -> Sequence[nn.Module]:
        return self._model.decoder.layers

    def _recompute(self, count: int) -> None:
        recompute_first(self._layers(), count, early_stop=False)

    def _dry_run(self, microbatches: Microbatches) -> None:
        self._run(replace(microbatches, count=self._pipeline.size()))  # as many as the first stage holds
        self._optimizer.clear()

    def _models(self) -> list[Any]:
        return [model for model in (self._model, self._reference) if model is not None]

    def _trains(self, tensor_mapping: mapping.TensorMapping) -> bool:
        return isinstance(self._outline[next(iter(tensor_mapping.shapes))], nn.Parameter)

    def _marked(self, model: Any) -> Any:
        """Mark each of the model's parameters with how it is split.

        Megatron reads from a parameter which ranks add up its gradient, and which count it in the norm.
        """
        for tensor_mapping in self._mine:
            for tensor in tensor_mapping.held(model):
                vars(tensor).update(
                    allreduce=tensor_mapping.split != "experts", tensor_model_parallel=tensor_mapping.split != "whole"
                )
        return model

    def _dithered(self, published: mapping.Reader) -> mapping.Reader:
        """Dither every parameter as it is read, since Megatron rounds even the norms' weights."""

        def read(name: str, expert: int | None) -> Tensor:
            weights = published(name, expert).to(self.compute.device, torch.float32, copy=True)
            if isinstance(self._outline[name], nn.Parameter):
                self._dither.spread(name, weights, (expert or 0) * weights.numel())
            return weights

        return read

    @torch.no_grad()
    def _fill(self, model: Any, read: mapping.Reader) -> None:
        for tensor_mapping in self._mine:
            for tensor, value in zip(tensor_mapping.held(model), tensor_mapping.cut(read), strict=True):
                check_fit({tensor_mapping.name: tensor}, {tensor_mapping.name: value.shape}, complete=True)
                tensor.copy_(value)
                self._optimizer.put(tensor, "value", value)

    def _gathered(self) -> Iterator[tuple[str, Tensor]]:
        """Yield every tensor whole, on every rank, one after another."""
        device, dtype = self.compute.device, self.compute.dtype
        for tensor_mapping in (each for each in self._tensor_mappings if not each.copy):
            if tensor_mapping.stage == self._pipeline.rank():
                tensors = tensor_mapping.join([tensor.detach() for tensor in tensor_mapping.held(self._model)])
            else:
                kind = dtype if self._trains(tensor_mapping) else torch.float32
                tensors = {
                    name: torch.empty(shape, dtype=kind, device=device) for name, shape in tensor_mapping.shapes.items()
                }
            while tensors:
                name = next(iter(tensors))
                tensor = tensors.pop(name).contiguous()
                if self._pipeline.size() > 1:
                    dist.broadcast(tensor, group=self._pipeline, group_src=tensor_mapping.stage)
                yield name, tensor

    def _share(self, field: str) -> dict[str, Tensor]:
        """Choose the tensors that this rank writes. The ranks that end up with the same tensors share them by size."""
        share: dict[str, Tensor] = {}
        dense = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        groups = {False: dense, True: replicas(expert=True)}
        loads = {experts: [0] * group.size() for experts, group in groups.items()}
        for tensor_mapping in (each for each in self._mine if not each.copy):
            values = tensor_mapping.held(self._model)
            if self._trains(tensor_mapping):
                values = [self._optimizer.get(parameter, field) for parameter in values]
            elif field != "value":
                continue
            tensors = tensor_mapping.join(values, all_experts=False)
            load = loads[tensor_mapping.split == "experts"]
            writer = load.index(min(load))
            load[writer] += sum(tensor.nbytes for tensor in tensors.values())
            if writer == groups[tensor_mapping.split == "experts"].rank():
                share |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        return share
