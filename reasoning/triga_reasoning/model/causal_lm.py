"""Any causal language model of transformers, as a policy. A decision is one action: the whole completion."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from triga import seeds
from triga.capabilities import (
    Batcher,
    CountsFlops,
    HasAutocastWeights,
    HasBatcher,
    HoldsGraphs,
    LoadsLazily,
    ModelFlops,
    ScoresSequences,
    SharedPrefixes,
    TruncatesSampling,
    matrices_in,
)
from triga.compilation.compiler import Compiler, uncompiled
from triga.compilation.training_graphs import replayable
from triga.device import full_precision, upload
from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns, Ragged, move
from triga.truncation import Truncation
from triga_reasoning.config.text import LOGITS, CausalLMConfig
from triga_reasoning.model import attention, experts, flops, head, images, loading, turns
from triga_reasoning.model.decoding import CachedDecoder, UncachedDecoder
from triga_reasoning.model.fixed_decoding import FixedCacheDecoder
from triga_reasoning.model.packing import Ids, pack
from triga_reasoning.model.refilling import RefillingBatcher
from triga_reasoning.model.sampling import StopStrings, truncate
from triga_reasoning.model.tokens import Vocabulary
from triga_reasoning.model.tree import TreeMask, pack_trees

SHARES_PROMPTS = ("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")
"""Architectures tested to mix tokens only through the mask and the positions that they are given."""
PLAIN_LOGITS = (*SHARES_PROMPTS, "mistral", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_text")
"""Those tested to do nothing to their output layer's result, which can then be computed a chunk at a time."""
_WIDTH_MULTIPLE = 32
"""On the compiled path, the rows of models that pack no trees are padded to a multiple of this."""


class CausalLM(
    Policy, CountsFlops, HasAutocastWeights, HasBatcher, HoldsGraphs, LoadsLazily, ScoresSequences, TruncatesSampling
):
    """A causal language model of transformers, as a policy."""

    host_columns = ("prompt", "images")

    def __init__(
        self,
        config: CausalLMConfig,
        max_new_tokens: int,
        dtype: torch.dtype,
        *,
        critic: bool,
        meta_init: bool = False,
        stop: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.max_tokens = max_new_tokens
        self._path, self.model = config.path, loading.load(config, dtype, meta_init=meta_init)
        vocabulary = Vocabulary.load(config)
        self.register_buffer("stop_ids", torch.tensor(vocabulary.stop_ids, dtype=torch.int64), False)
        self.stop_strings = StopStrings(vocabulary.tokenizer if stop else None, stop)
        self.value_head = nn.Linear(self.model.get_output_embeddings().weight.shape[1], 1) if critic else None
        for parameter in self.value_head.parameters() if self.value_head else ():
            nn.init.zeros_(parameter)
        settings = self.model.config
        self.shares_groups = (
            settings.model_type in SHARES_PROMPTS
            and settings._attn_implementation == "sdpa"
            and not getattr(settings, "sliding_window", None)
        )
        self.packs_prefixes = self.shares_groups
        if self.shares_groups:
            settings._attn_implementation = attention.NAME
        self._image_processor = (
            images.ImageProcessor(config, settings) if settings.model_type in images.VLM_TYPES else None
        )
        self._accepts = set(inspect.signature(self.model.forward).parameters)
        self._dtype = dtype
        self._has_experts = any(weight.dim() == 3 for weight in self.parameters())
        self._fixed_decoder = FixedCacheDecoder(self, dtype) if self.shares_groups else None
        if self.shares_groups and dtype != torch.float32:  # transformers' own would not round float32 weights.
            self._use_own_experts()
        if not config.lora_rank:
            self.model.get_input_embeddings().register_forward_hook(partial(_rounded, dtype))

    def use_compiler(self, compiler: Compiler) -> None:
        super().use_compiler(compiler)
        # A state-space model's scan can be compiled only for a known length.
        compiler.any_length = not any(hasattr(module, "A_log") for module in self.modules())
        if self.shares_groups:
            self._fixed_decoder = FixedCacheDecoder(self, self._dtype)
            self._use_own_experts()

    def _use_own_experts(self) -> None:
        if self._has_experts:
            self.model.config._experts_implementation = experts.NAME

    def free_graphs(self) -> None:
        if self._fixed_decoder:
            self._fixed_decoder.free()

    def batcher(self, most_decisions: int) -> Batcher | None:
        if self._fixed_decoder is None:
            return None
        return RefillingBatcher(self._fixed_decoder, self.max_tokens, most_decisions, self.model.device)

    def tensors(self) -> dict[str, Tensor]:
        return {name.removeprefix("model."): tensor for name, tensor in super().tensors().items()}

    def autocast_weights(self) -> set[nn.Parameter]:
        """Return the weights that mixed precision rounds.

        The output layer is often tied to the embeddings, so those are rounded with it.
        """
        outer = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
        decay_rates = {module.A_log for module in self.modules() if hasattr(module, "A_log")}  # read in float32
        return (matrices_in(self.blocks()) | {layer.weight for layer in outer}) - decay_rates

    def blocks(self) -> Sequence[nn.Module]:
        """Return the decoder's layers. A vision tower's are left out, since a rank with no image would not run them."""
        text = self.model.get_decoder() if self._image_processor else self.model
        return [module for module in text.modules() if isinstance(module, GradientCheckpointingLayer)]

    def pretrained(self) -> Iterator[tuple[str, Tensor]]:
        return ((f"model.{name}", tensor) for name, tensor in loading.stream(self._path, self.model))

    def scoring_device(self, device: torch.device) -> torch.device:
        return torch.device("cpu")

    def cost(self, inputs: Columns) -> Tensor:
        return turns.tokens(inputs)

    def shared_prefixes(self, inputs: Columns) -> SharedPrefixes:
        return turns.shared_prompts(inputs)

    def continues(self, inputs: Columns) -> Tensor:
        return turns.continues(inputs)

    def model_flops(self, inputs: Columns) -> ModelFlops:
        prompts = turns.shared_prompts(inputs)
        return flops.count(
            self.model, self.blocks(), prompts, inputs["completion"].lengths.cpu(), turns.continues(inputs)
        )

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        assert isinstance(chunks, Ragged)
        return Decisions(chunks, obs | {"completion": chunks}, chunks.lengths, {})

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        sequences, completions = turns.merge(inputs), inputs["completion"].to(self.model.device)
        if not self.shares_groups:
            columns = self._score_rows(sequences, _images(inputs), completions.values, temperature, entropy)
        else:
            columns = self._score_trees(sequences, completions.values, temperature, entropy)
        return {name: Ragged(column, completions.offsets) for name, column in columns.items()}

    def _score_trees(self, sequences: turns.Sequences, token_ids: Tensor, temperature: float, entropy: bool) -> Columns:
        device, body = self.model.device, self.model.model
        row = pack_trees(sequences.prompts, sequences.completions, device)
        ids, positions = upload(torch.stack([row.ids, row.positions]), device)
        mask = TreeMask.of(row, device, self._dtype, compiled=self.compiler.enabled)
        if self._has_experts and not experts.groups_on_device(device, self._dtype):
            states = self._run_tree(ids, positions, mask)
        else:
            states = replayable(self._run_tree, ids, positions, mask)
        predictors = row.predictors[sequences.own_tokens]
        if self.compiler.enabled:
            states = states[upload(predictors, device)]
            return head.score(self, states, token_ids, temperature, entropy=entropy, dtype=self._dtype)
        prefixes, prefix_of_token = predictors.unique(return_inverse=True)
        states = body.norm(states[upload(prefixes, device)])
        log_probs = partial(_log_probs, self.model.lm_head, temperature, entropy)
        return self._columns(log_probs, states, self._values(states), prefix_of_token, token_ids)

    def _run_tree(self, ids: Tensor, positions: Tensor, mask: TreeMask) -> Tensor:
        return self.run_layers(ids[None], positions[None], [mask] * len(self.model.model.layers))[0]

    def _score_rows(
        self,
        sequences: turns.Sequences,
        all_images: Sequence[Tensor],
        token_ids: Tensor,
        temperature: float,
        entropy: bool,
    ) -> Columns:
        """Score each sequence in a row of its own, by the model's own forward pass."""
        from_hidden = self.model.config.model_type in PLAIN_LOGITS
        output_layer = self.model.get_output_embeddings() if from_hidden else nn.Identity()
        seen = [all_images[decision] for decision in sequences.last_decisions] if all_images else ()
        states, values, prefix_of_token = self.predict(
            sequences.prompts, sequences.completions, seen, own_tokens=sequences.own_tokens, hidden=from_hidden
        )
        log_probs = partial(_log_probs, output_layer, temperature, entropy)
        return self._columns(log_probs, states, values, prefix_of_token, token_ids)

    def _columns(
        self,
        log_probs: Callable[..., Tensor],
        states: Tensor,
        values: Tensor | None,
        prefix_of_token: Tensor,
        token_ids: Tensor,
    ) -> Columns:
        """Return each token's scores, from the states and the values of the distinct prefixes."""
        vocabulary = self.model.get_output_embeddings().weight.shape[0]
        scores = _in_chunks(log_probs, states, prefix_of_token, token_ids, chunk_size=max(1, LOGITS // vocabulary))
        columns: Columns = dict(zip(("logprob", "entropy"), scores, strict=False))
        return columns if values is None else columns | {"value": values[upload(prefix_of_token, states.device)]}

    @full_precision()
    def _values(self, states: Tensor) -> Tensor | None:
        return self.value_head(states.float())[:, 0] if self.value_head else None

    def run_layers(self, ids: Tensor, positions: Tensor, masks: Sequence[TreeMask | attention.FixedCache]) -> Tensor:
        """Return the states before the last norm, for a model of `SHARES_PROMPTS`. Each layer has its own mask.

        transformers' own loop finds a layer's cache by the layer's number, and so would compile each layer apart.
        """
        body = self.model.model
        states = body.embed_tokens(ids)
        rope_cos_sin = body.rotary_emb(states, positions)
        for layer, mask in zip(body.layers, masks, strict=True):
            states = layer(states, attention_mask=mask, position_embeddings=rope_cos_sin)
        return states

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        return self.act_truncated(obs, keys, temperature, None)

    def act_truncated(self, obs: Columns, keys: Tensor, temperature: float, truncation: Truncation | None) -> Decisions:
        """Sample a completion for each prompt.

        Each distinct prompt is read once, and a finished sequence leaves the batch.
        """
        draws = seeds.uniform(keys, self.max_tokens)
        if self._fixed_decoder:
            ids, lengths, columns = self._fixed_decoder.generate(obs["prompt"].tuples(), draws, temperature, truncation)
        else:
            with uncompiled():  # A cache that grows would need new graphs for each layer.
                ids, lengths, columns = self._generate(obs, draws, temperature, truncation)
        sampled = {name: Ragged.from_padded(column, lengths).values for name, column in columns.items()}
        return self.encode(obs, Ragged.from_padded(ids, lengths))._replace(tokens=sampled)

    def _generate(
        self, obs: Columns, draws: Tensor, temperature: float, truncation: Truncation | None
    ) -> tuple[Tensor, Tensor, Columns]:
        """Return the ids, their lengths, and the columns of `Decisions.tokens`, each padded to `max_tokens`."""
        ids = torch.zeros_like(draws, dtype=torch.int64)
        columns = {"logprob": torch.zeros_like(draws, dtype=torch.float32)}
        if self.value_head:
            columns["value"] = torch.zeros_like(columns["logprob"])
        lengths = torch.zeros_like(ids[:, 0])
        live = torch.arange(len(draws), device=draws.device)
        prompts, cached = obs["prompt"].tuples(), "past_key_values" in self._accepts
        decoder = CachedDecoder(self, prompts, _images(obs)) if cached else UncachedDecoder(self, prompts)
        for position in range(self.max_tokens):
            logits, values = decoder.predict()
            logprobs = truncate((logits / (temperature or 1.0)).log_softmax(1), truncation)
            tokens = _sample(logprobs, draws[live, position]) if temperature else logprobs.argmax(1)
            ids[live, position], lengths[live] = tokens, position + 1
            columns["logprob"][live, position] = logprobs.gather(1, tokens[:, None])[:, 0]
            if values is not None:
                columns["value"][live, position] = values
            stopped = torch.isin(tokens, self.get_buffer("stop_ids"))
            if self.stop_strings:
                stopped |= stopped.new_tensor(
                    [self.stop_strings.found(row) for row in ids[live, : position + 1].tolist()]
                )
            going = (~stopped).nonzero()[:, 0]
            if not len(going):
                break
            live = live[going]
            decoder.extend(going, tokens[going])
        return ids, lengths, columns

    def predict(
        self,
        prompts: Sequence[Ids],
        completions: Sequence[Ids],
        packed_images: Sequence[Tensor] = (),
        *,
        own_tokens: Tensor | slice = slice(None),
        hidden: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return logits and values for each distinct prefix, and the prefix that predicts each completion token.

        The last is on the host. Only `own_tokens` among the completions' tokens are predicted.
        """
        device, multiple = self.model.device, _WIDTH_MULTIPLE if self.compiler.enabled else 1
        packing = pack(prompts, completions, share=False, device=device, multiple=multiple)
        cells, predictor = packing.predictors[own_tokens].unique(return_inverse=True)
        options: dict[str, Any] = {}
        if packed_images:
            lengths = torch.tensor([len(p) + len(c) - 1 for p, c in zip(prompts, completions, strict=True)])
            mask = (torch.arange(packing.ids.shape[1]) < lengths[:, None]).to(packing.ids)
            options |= self.vision_inputs(packing.ids, mask, packed_images) | {"attention_mask": mask}
        logits, values, _ = self.run(upload(cells, device), packing.ids, hidden=hidden, **options)
        return logits, values, predictor

    def vision_inputs(self, ids: Tensor, mask: Tensor, packed_images: Sequence[Tensor]) -> dict[str, Any]:
        """Return the model's arguments for rows with these packed images."""
        options = move(self._image_processor.pixels(packed_images), ids.device) if self._image_processor else {}
        if "image_grid_thw" in options:
            kinds = (ids == self.model.config.image_token_id).int()
            grids = {"image_grid_thw": options["image_grid_thw"], "attention_mask": mask}
            options["position_ids"], _ = self.model.model.get_rope_index(ids, kinds, **grids)
        return options

    def run(
        self, cells: Tensor, ids: Tensor, use_cache: bool = False, *, hidden: bool = False, **options: Any
    ) -> tuple[Tensor, Any, Any]:
        """Run the model.

        Return float32 logits, or else `hidden` states, and values, at the `cells` of the flattened rows; and the
        model's cache.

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
        return states[0] if hidden else output.logits[0].float(), self._values(states[0]), output.get("past_key_values")


def _log_probs(
    output_layer: nn.Module, temperature: float, entropy: bool, states: Tensor, prefix_of_token: Tensor, ids: Tensor
) -> Tensor:
    """Return [1, tokens] log-probs, or with `entropy` [2, tokens]. `states` has a row for each prefix."""
    logprobs = (output_layer(states).float() / temperature).log_softmax(1)
    entropies = [-(logprobs.exp() * logprobs).sum(1)[prefix_of_token]] if entropy else []
    return torch.stack([logprobs[prefix_of_token, ids], *entropies])


def _in_chunks(
    log_probs: Callable[..., Tensor], states: Tensor, prefix_of_token: Tensor, ids: Tensor, chunk_size: int
) -> Tensor:
    """Call `log_probs` on `chunk_size` prefixes at a time. Only one chunk's logits exist at any time.

    The first chunk goes last, and keeps its logits for the backward pass. The others' are computed again there.

    Two completions of one prompt share prefix 0, so their tokens have the prefixes [0, 1, 0, 2]. With chunks of 2,
    the first chunk scores tokens [0, 2, 1] and the second token [3]. The results then go back into the tokens' order.
    """
    if len(states) <= chunk_size:
        return log_probs(states, upload(prefix_of_token, states.device), ids)
    by_prefix = prefix_of_token.argsort(stable=True)
    tokens_per_chunk = (prefix_of_token // chunk_size).bincount().tolist()
    indices = torch.stack([prefix_of_token % chunk_size, by_prefix, by_prefix.argsort()])
    row_in_chunk, by_prefix, original_order = upload(indices, states.device)
    pairs = zip(states.split(chunk_size), by_prefix.split(tokens_per_chunk), strict=True)
    first, *others = ((chunk, row_in_chunk[tokens], ids[tokens]) for chunk, tokens in pairs)
    recomputed = [checkpoint(log_probs, *chunk, use_reentrant=False) for chunk in others]
    return torch.cat([log_probs(*first), *recomputed], 1)[:, original_order]


def _rounded(dtype: torch.dtype, module: nn.Module, ids: Any, embeddings: Tensor) -> Tensor:
    """Give a trainer the embeddings that an engine with 16-bit weights has, and both a float32 residual stream."""
    return embeddings.to(dtype).float()


def _images(columns: Columns) -> Sequence[Tensor]:
    return columns["images"].values.split(columns["images"].lengths.tolist()) if "images" in columns else ()


def _sample(logprobs: Tensor, draws: Tensor) -> Tensor:
    """Draw a token for each row, by inverting its cumulative distribution at its uniform draw."""
    cumulative = logprobs.exp().cumsum(1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])[:, 0]
    return tokens.clamp(max=logprobs.shape[1] - 1)  # A row of NaNs falls past the end. Its log-prob gives it away.
