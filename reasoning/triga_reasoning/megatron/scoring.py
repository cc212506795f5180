"""Log-probs from Megatron's model, with a sequence, a vocabulary and the layers each spread over ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from triga.device import upload
from triga.ragged import Columns, Ragged
from triga.training.base_trainer import Microbatches
from triga_reasoning.config.text import LOGITS
from triga_reasoning.megatron.layers import AttentionInputs
from triga_reasoning.model import turns
from triga_reasoning.model.packing import Packing, pack


class Scorer:
    """What runs micro-batches through Megatron's pipeline, and gives their log-probs.

    `rotary` is the transformers model's own embedding of positions, with whatever scaling its config asks for.
    """

    def __init__(self, rotary: Any, vocabulary: int, device: torch.device) -> None:
        self._rotary, self._vocabulary, self._device = rotary.to(device), vocabulary, device
        self._tensor = parallel_state.get_tensor_model_parallel_group()
        self._context = parallel_state.get_context_parallel_group()

    def run(self, model: Any, microbatches: Microbatches) -> None:
        """Score the micro-batches through Megatron's pipeline schedule. Only the last stage sees scores."""

        def forward(indices: Any, model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            inputs = microbatches.inputs(index := next(indices))
            # Each rank's part of a row must be equally long, and Megatron halves the parts under context parallelism.
            multiple = self._tensor.size() * self._context.size() * min(2, self._context.size())
            sequences = turns.merge(inputs)
            sizes = {"hidden_size": model.config.hidden_size, "multiple": multiple}
            packing = pack(sequences.prompts, sequences.completions, share=True, device=self._device, **sizes)
            packing = packing._replace(predictors=packing.predictors[sequences.own_tokens])

            def loss_fn(hidden: Tensor) -> tuple[Tensor, int, None]:
                scored = self._scores(model, hidden, packing, inputs["completion"], microbatches)
                return microbatches.loss_fn(index, scored), 0, None

            return self._stage(model, packing), loss_fn

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(range(microbatches.count)),
            model=model,
            num_microbatches=microbatches.count,
            seq_length=0,  # stages tell each other the sizes
            micro_batch_size=0,
            forward_only=not torch.is_grad_enabled(),
        )

    def _stage(self, model: Any, packing: Packing) -> Tensor:
        """Run this pipeline stage, and return [this rank's width, rows, hidden]."""
        ids, positions = packing.ids, packing.positions
        positions = torch.arange(ids.shape[1], device=ids.device)[None] if positions is None else positions
        angles = self._rotary(ids.new_empty(0, dtype=model.config.params_dtype), positions)
        cos, sin = (part.transpose(0, 1)[:, :, None] for part in angles)
        mine = ids.chunk(self._context.size(), 1)[self._context.rank()]
        hidden = model.embedding(mine, None) if model.pre_process else None
        return model.decoder(hidden, AttentionInputs(cos, sin, packing.mask))

    def _scores(
        self, model: Any, hidden: Tensor, packing: Packing, completions: Ragged, microbatches: Microbatches
    ) -> Columns:
        """Return each completion token's log-prob and, if asked, its entropy. Every rank of the stage gets them all.

        On each rank, gradients flow only through the part that it computed.
        """
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self._tensor)
        cells, width = packing.predictors, packing.ids.shape[1]
        row, column = cells // width, cells % width - self._context.rank() * len(hidden)
        here = ((column >= 0) & (column < len(hidden))).nonzero()[:, 0]
        completions = completions.to(self._device)
        row, column, here = upload(torch.stack([row[here], column[here], here]), self._device)
        tied = model.share_embeddings_and_output_weights
        weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
        log_probs = partial(self._log_probs, weight, microbatches.temperature, microbatches.entropy)
        size = max(1, LOGITS // len(weight))
        chunks = zip(hidden[column, row].split(size), completions.values[here].split(size), strict=True)
        scored = torch.cat(
            [checkpoint(log_probs, *chunk, use_reentrant=False, early_stop=False) for chunk in chunks], 1
        )
        scored = scored.new_zeros(len(scored), len(cells)).index_copy(1, here, scored)
        scored = tensor_parallel.reduce_from_tensor_model_parallel_region(scored, self._context)
        return {
            name: Ragged(values, completions.offsets)
            for name, values in zip(("logprob", "entropy"), scored, strict=False)
        }

    def _log_probs(self, weight: Tensor, temperature: float, entropy: bool, rows: Tensor, ids: Tensor) -> Tensor:
        """Return [1 or 2, tokens]: the log-probs, and the entropies if asked.

        Ranks exchange three numbers a token, and never logits.
        """
        first = self._tensor.rank() * len(weight)
        logits = F.linear(rows, weight[: self._vocabulary - first]).float() / temperature
        local = (ids - first).clamp(0, logits.shape[1] - 1)
        sums = [logits.logsumexp(1), logits.gather(1, local[:, None])[:, 0] * (local == ids - first)]
        sums += [(logits.softmax(1) * logits).sum(1)] if entropy else []
        totals, chosen, *means = tensor_parallel.gather_from_tensor_model_parallel_region(torch.stack(sums)[..., None])
        total = totals.logsumexp(1)
        return torch.stack([chosen.sum(1) - total, *(total - (totals.softmax(1) * mean).sum(1) for mean in means)])
