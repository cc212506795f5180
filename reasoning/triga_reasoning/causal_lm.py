"""Any causal language model of transformers, as a policy. A decision is one action: the whole completion."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, GradientCheckpointingLayer

from triga import seeds
from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns, Ragged
from triga_reasoning import loading
from triga_reasoning.config import CausalLMConfig
from triga_reasoning.packing import Ids, pack
from triga_reasoning.tokens import Vocabulary

SHARES_PROMPTS = ("llama", "qwen2", "qwen3")
"""Architectures tested to mix tokens only through the mask and the positions that they are given."""


class CausalLM(Policy):
    def __init__(
        self, config: CausalLMConfig, max_new_tokens: int, dtype: torch.dtype, *, critic: bool, hollow: bool = False
    ) -> None:
        super().__init__()
        self.max_tokens = max_new_tokens
        self._path, self.model = config.path, loading.load(config, dtype, hollow=hollow)
        self.register_buffer("stop_ids", torch.tensor(Vocabulary.load(config).stop_ids, dtype=torch.int64), False)
        self.value_head = nn.Linear(self.model.get_output_embeddings().weight.shape[1], 1) if critic else None
        for parameter in self.value_head.parameters() if self.value_head else ():
            nn.init.zeros_(parameter)
        settings = self.model.config
        self.shares_prompts = (
            settings.model_type in SHARES_PROMPTS
            and settings._attn_implementation == "sdpa"
            and not getattr(settings, "sliding_window", None)
        )
        self._accepts = set(inspect.signature(self.model.forward).parameters)

    def tensors(self) -> dict[str, Tensor]:
        return {name.removeprefix("model."): tensor for name, tensor in super().tensors().items()}

    def blocks(self) -> Sequence[nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def pretrained(self) -> Iterator[tuple[str, Tensor]]:
        return ((f"model.{name}", tensor) for name, tensor in loading.stream(self._path, self.model))

    def cost(self, inputs: Columns) -> Tensor:
        return inputs["prompt"].lengths + inputs["completion"].lengths

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        assert isinstance(chunks, Ragged)
        return Decisions(chunks, {"prompt": obs["prompt"], "completion": chunks}, chunks.lengths, {})

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        completions = inputs["completion"]
        logits, values, predictor = self._predict(inputs["prompt"].tuples(), completions.tuples())
        logprobs = (logits / temperature).log_softmax(1)
        columns = {"logprob": logprobs[predictor, completions.values]}
        if values is not None:
            columns["value"] = values[predictor]
        if entropy:
            columns["entropy"] = -(logprobs.exp() * logprobs).sum(1)[predictor]
        return {name: Ragged(column, completions.offsets) for name, column in columns.items()}

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        """Each distinct prompt is read once, and a finished sequence leaves the batch."""
        draws = seeds.uniform(keys, self.max_tokens)
        ids = torch.zeros_like(draws, dtype=torch.int64)
        columns = {"logprob": torch.zeros_like(draws, dtype=torch.float32)}
        if self.value_head:
            columns["value"] = torch.zeros_like(columns["logprob"])
        lengths = torch.zeros_like(keys)
        live = torch.arange(len(keys), device=keys.device)
        decoder = (_CachedDecoder if "past_key_values" in self._accepts else _Decoder)(self, obs["prompt"].tuples())
        for position in range(self.max_tokens):
            logits, values = decoder.predict()
            logprobs = (logits / (temperature or 1.0)).log_softmax(1)
            tokens = _sample(logprobs, draws[live, position]) if temperature else logprobs.argmax(1)
            ids[live, position], lengths[live] = tokens, position + 1
            columns["logprob"][live, position] = logprobs.gather(1, tokens[:, None])[:, 0]
            if values is not None:
                columns["value"][live, position] = values
            going = (~torch.isin(tokens, self.get_buffer("stop_ids"))).nonzero()[:, 0]
            if not len(going):
                break
            live = live[going]
            decoder.extend(going, tokens[going])
        sampled = {name: Ragged.from_padded(column, lengths).values for name, column in columns.items()}
        return self.encode(obs, Ragged.from_padded(ids, lengths))._replace(tokens=sampled)

    def _predict(self, prompts: Sequence[Ids], completions: Sequence[Ids]) -> tuple[Tensor, Tensor | None, Tensor]:
        """Logits and values for each distinct prefix, and for each completion token, the prefix that predicts it."""
        packing = pack(prompts, completions, share=self.shares_prompts, device=self.model.device)
        cells, predictor = (index.to(self.model.device) for index in packing.predictors.unique(return_inverse=True))
        logits, values, _ = self.run(cells, packing.ids, attention_mask=packing.mask, position_ids=packing.positions)
        return logits, values, predictor

    def run(self, cells: Tensor, ids: Tensor, use_cache: bool = False, **options: Any) -> tuple[Tensor, Any, Any]:
        """Float32 logits and values at `cells` of the flattened rows, and the model's cache.

        The cells are chosen in a hook on the output layer. The model's own forward pass still runs whole, with
        whatever it does to logits afterwards, such as capping or scaling them.
        """
        hidden = []

        def choose(module: nn.Module, args: tuple[Tensor]) -> Tensor:
            hidden.append(args[0].flatten(0, 1)[cells])
            return hidden[0][None]

        options = {name: value for name, value in options.items() if name in self._accepts}
        with self.model.get_output_embeddings().register_forward_pre_hook(choose):
            output = self.model(input_ids=ids, use_cache=use_cache, **options)
        values = self.value_head(hidden[0].float())[:, 0].float() if self.value_head else None
        return output.logits[0].float(), values, output.get("past_key_values")


class _Decoder:
    """Reads each whole sequence again for each token: for models whose state is not a transformers cache."""

    def __init__(self, policy: CausalLM, prompts: Sequence[Ids]) -> None:
        self._policy, self._sequences = policy, prompts

    def predict(self) -> tuple[Tensor, Tensor | None]:
        logits, values, row = self._policy._predict(self._sequences, [(0,)] * len(self._sequences))
        return logits[row], None if values is None else values[row]

    def extend(self, rows: Tensor, tokens: Tensor) -> None:
        """Keep only `rows`, each with one more token."""
        self._sequences = [
            (*self._sequences[row], token) for row, token in zip(rows.tolist(), tokens.tolist(), strict=True)
        ]


class _NarrowCache(DynamicCache):
    """Under autocast, rotary embeddings widen the keys to float32, and the stock cache widens the values to match."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return super().update(keys.to(values.dtype), values, *args, **kwargs)


class _CachedDecoder:
    def __init__(self, policy: CausalLM, prompts: Sequence[Ids]) -> None:
        self._policy, device = policy, policy.model.device
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        rows = [torch.tensor(prompt, device=device) for prompt in distinct]
        self._ids = pad_sequence(rows, batch_first=True, padding_side="left")
        self._mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
        self._cache: Any = _NarrowCache() if policy.shares_prompts else None
        # For each live sequence, its row in the cache. Until the first token, a group shares one.
        self._row = torch.tensor([distinct[prompt] for prompt in prompts], device=device)

    def predict(self) -> tuple[Tensor, Tensor | None]:
        count, width = self._ids.shape
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
        last = torch.arange(1, count + 1, device=self._ids.device) * width - 1
        logits, values, self._cache = self._policy.run(
            last, self._ids, True, attention_mask=self._mask, position_ids=positions, past_key_values=self._cache
        )
        return logits[self._row], None if values is None else values[self._row]

    def extend(self, rows: Tensor, tokens: Tensor) -> None:
        kept = self._row[rows]
        if not len(kept) == len(self._row) == len(self._mask):
            self._cache.reorder_cache(kept)
        self._ids, self._mask = tokens[:, None], nn.functional.pad(self._mask[kept], (0, 1), value=1)
        self._row = torch.arange(len(kept), device=kept.device)


def _sample(logprobs: Tensor, draws: Tensor) -> Tensor:
    """Invert each row's cumulative distribution at its uniform draw."""
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    return torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])[:, 0]
