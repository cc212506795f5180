"""Any causal language model of transformers, as a policy. A decision is one action: the whole completion."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from triga import seeds
from triga.device import full_precision, upload
from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns, Ragged, move
from triga_reasoning import attention, images, loading
from triga_reasoning.config import LOGITS, CausalLMConfig
from triga_reasoning.decoding import CachedDecoder, Decoder
from triga_reasoning.packing import Ids, pack
from triga_reasoning.tokens import Vocabulary

SHARES_PROMPTS = ("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")
"""Architectures tested to mix tokens only through the mask and the positions that they are given."""
PLAIN_LOGITS = (*SHARES_PROMPTS, "mistral", "qwen2_5_vl", "qwen3_vl")
"""Those tested to do nothing to their output layer's result, which can then be computed a chunk at a time."""


class CausalLM(Policy):
    scores_from_host = True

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
        self.shares_groups = (
            settings.model_type in SHARES_PROMPTS
            and settings._attn_implementation == "sdpa"
            and not getattr(settings, "sliding_window", None)
        )
        if self.shares_groups:
            settings._attn_implementation = attention.NAME
        self._eyes = images.Eyes(config, settings) if settings.model_type in images.SEEING else None
        self._accepts = set(inspect.signature(self.model.forward).parameters) | {"triga_cache"}

    def tensors(self) -> dict[str, Tensor]:
        return {name.removeprefix("model."): tensor for name, tensor in super().tensors().items()}

    def blocks(self) -> Sequence[nn.Module]:
        """Without a vision tower's, which a rank with no image would not run."""
        text = self.model.get_decoder() if self._eyes else self.model
        return [module for module in text.modules() if isinstance(module, GradientCheckpointingLayer)]

    def pretrained(self) -> Iterator[tuple[str, Tensor]]:
        return ((f"model.{name}", tensor) for name, tensor in loading.stream(self._path, self.model))

    def cost(self, inputs: Columns) -> Tensor:
        return inputs["prompt"].lengths + inputs["completion"].lengths

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        assert isinstance(chunks, Ragged)
        return Decisions(chunks, obs | {"completion": chunks}, chunks.lengths, {})

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        completions, plain = inputs["completion"], self.model.config.model_type in PLAIN_LOGITS
        head = self.model.get_output_embeddings() if plain else nn.Identity()
        rows, values, row = self.predict(inputs["prompt"].tuples(), completions.tuples(), _images(inputs), hidden=plain)

        def rate(rows: Tensor, row: Tensor, ids: Tensor) -> Tensor:
            logprobs = (head(rows).float() / temperature).log_softmax(1)
            spread = [-(logprobs.exp() * logprobs).sum(1)[row]] if entropy else []
            return torch.stack([logprobs[row, ids], *spread])

        size, order = max(1, LOGITS // self.model.get_output_embeddings().weight.shape[0]), row.argsort(stable=True)
        counts, ids = (row // size).bincount().tolist(), upload(completions.values, rows.device)
        row, order, back = upload(torch.stack([row, order, order.argsort()]), rows.device)
        if len(rows) <= size:
            rated = rate(rows, row, ids)
        else:  # each chunk's logits are dropped, and computed again in the backward pass
            chunks = zip(rows.split(size), order.split(counts), strict=True)
            parts = [checkpoint(rate, part, row[at] % size, ids[at], use_reentrant=False) for part, at in chunks]
            rated = torch.cat(parts, 1)[:, back]
        columns = dict(zip(("logprob", "entropy"), rated, strict=False)) | (
            {} if values is None else {"value": values[row]}
        )
        offsets = upload(completions.offsets, rows.device)
        return {name: Ragged(column, offsets) for name, column in columns.items()}

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        """Each distinct prompt is read once, and a finished sequence leaves the batch."""
        draws = seeds.uniform(keys, self.max_tokens)
        ids = torch.zeros_like(draws, dtype=torch.int64)
        columns = {"logprob": torch.zeros_like(draws, dtype=torch.float32)}
        if self.value_head:
            columns["value"] = torch.zeros_like(columns["logprob"])
        lengths = torch.zeros_like(keys)
        live = torch.arange(len(keys), device=keys.device)
        prompts, cached = obs["prompt"].tuples(), "past_key_values" in self._accepts
        decoder = CachedDecoder(self, prompts, _images(obs)) if cached else Decoder(self, prompts)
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

    def predict(
        self, prompts: Sequence[Ids], completions: Sequence[Ids], seen: Sequence[Tensor] = (), *, hidden: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Logits and values for each distinct prefix, and for each completion token, the prefix that predicts it.

        The last is on the host.
        """
        device, hidden_size = self.model.device, self.model.get_output_embeddings().weight.shape[1]
        packing = pack(prompts, completions, share=self.shares_groups, device=device, hidden_size=hidden_size)
        cells, predictor = packing.predictors.unique(return_inverse=True)
        options: dict[str, Any] = {"attention_mask": packing.mask, "position_ids": packing.positions}
        if seen:  # then each row is one sequence.
            lengths = torch.tensor([len(p) + len(c) - 1 for p, c in zip(prompts, completions, strict=True)])
            mask = (torch.arange(packing.ids.shape[1]) < lengths[:, None]).to(packing.ids)
            options |= self.sight(packing.ids, mask, seen) | {"attention_mask": mask}
        logits, values, _ = self.run(upload(cells, device), packing.ids, hidden=hidden, **options)
        return logits, values, predictor

    def sight(self, ids: Tensor, mask: Tensor, seen: Sequence[Tensor]) -> dict[str, Any]:
        """The model's arguments for rows with these packed images."""
        options = move(self._eyes.pixels(seen), ids.device) if self._eyes else {}
        if "image_grid_thw" in options:
            kinds = (ids == self.model.config.image_token_id).int()
            grids = {"image_grid_thw": options["image_grid_thw"], "attention_mask": mask}
            options["position_ids"], _ = self.model.model.get_rope_index(ids, kinds, **grids)
        return options

    def run(
        self, cells: Tensor, ids: Tensor, use_cache: bool = False, *, hidden: bool = False, **options: Any
    ) -> tuple[Tensor, Any, Any]:
        """Float32 logits, or else `hidden` states, and values at `cells` of the flattened rows; and the model's cache.

        The cells are chosen in a hook on the output layer. The model's own forward pass still runs whole, with
        whatever it does to logits afterwards, such as capping or scaling them.
        """
        states = []

        def choose(module: nn.Module, args: tuple[Tensor]) -> Tensor:
            states.append(args[0].flatten(0, 1)[cells])
            return states[0][None, : 0 if hidden else None]

        options = {name: value for name, value in options.items() if name in self._accepts}
        with self.model.get_output_embeddings().register_forward_pre_hook(choose):
            output = self.model(input_ids=ids, use_cache=use_cache, **options)
        with full_precision():
            values = self.value_head(states[0].float())[:, 0] if self.value_head else None
        return states[0] if hidden else output.logits[0].float(), values, output.get("past_key_values")


def _images(columns: Columns) -> Sequence[Tensor]:
    return columns["images"].values.split(columns["images"].lengths.tolist()) if "images" in columns else ()


def _sample(logprobs: Tensor, draws: Tensor) -> Tensor:
    """Invert each row's cumulative distribution at its uniform draw."""
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    return torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])[:, 0]
