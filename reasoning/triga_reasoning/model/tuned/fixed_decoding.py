"""The tuned path's decoding: a cache at fixed addresses, and one CUDA graph for each token, with its draw inside.

A graph is for one number of sequences and one length of cache. Both come from a short ladder of sizes. Every few
tokens the host looks at which sequences have stopped, and moves to fewer rows or a longer cache if that is due.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from triga.device import upload
from triga.ragged import Columns
from triga.truncation import Truncation
from triga.tuning.graphs import Graphs
from triga.tuning.padding import bucket_size, padded_rows
from triga_reasoning.model.attention import FixedCache
from triga_reasoning.model.packing import Ids
from triga_reasoning.model.protocol import LanguageModel
from triga_reasoning.model.tree import TreeMask, pack_trees
from triga_reasoning.model.tuned import head

TOKENS_BETWEEN_CHECKS = 8
_FEWEST_ROWS = 8
_SHORTEST_CACHE = 128
_PREFILL_TOKENS = {"cpu": 2048, "cuda": 16384}
"""The most prompt tokens in one forward pass. A CPU's attention costs the square of it."""


class _Progress:
    """What a token's graph reads and writes besides the cache, for up to `capacity` sequences.

    The live sequences are the first rows of `token`, `position`, `stopped` and `sequence`. The other tensors have a
    row for each sequence as it was asked for, and a last one into which filler rows write.
    """

    def __init__(self, capacity: int, max_tokens: int, columns: Sequence[str], device: torch.device) -> None:
        zeros = partial(torch.zeros, device=device)
        self.capacity, self.max_tokens = capacity, max_tokens
        self.step = zeros(1, dtype=torch.int64)
        self.token = zeros(capacity, dtype=torch.int64)
        self.position = zeros(capacity, dtype=torch.int64)
        self.stopped = zeros(capacity, dtype=torch.bool)
        self.sequence = zeros(capacity, dtype=torch.int64)
        self.uniforms = zeros(capacity + 1, max_tokens, dtype=torch.float64)
        self.lengths = zeros(capacity + 1, dtype=torch.int64)
        self.ids = zeros(capacity + 1, max_tokens, dtype=torch.int64)
        self.columns = {name: zeros(capacity + 1, max_tokens, dtype=torch.float32) for name in columns}

    def keep(self, rows: Tensor, live: int) -> None:
        """Bring these rows to the front. Those after the first `live` are fillers."""
        for column in (self.token, self.position, self.stopped, self.sequence):
            column[: len(rows)] = column[rows]
        self.stopped[live:].fill_(True)
        self.sequence[live:].fill_(self.capacity)


class _CacheMemory:
    """Flat memory for each layer's keys and values, seen as [rows, heads, length, size] for any shape that fits."""

    def __init__(self, policy: LanguageModel, dtype: torch.dtype) -> None:
        attention, settings = policy.model.model.layers[0].self_attn, policy.model.config
        if hasattr(attention, "qk_head_dim"):  # DeepSeek's latent attention expands its keys for every head.
            self._heads, sizes = settings.num_attention_heads, (attention.qk_head_dim, attention.v_head_dim)
        else:
            self._heads, sizes = settings.num_key_value_heads, (attention.head_dim, attention.head_dim)
        self._sizes = sizes * len(policy.model.model.layers)
        self._flat = [torch.empty(0, dtype=dtype, device=policy.model.device) for _ in self._sizes]
        self._tokens = 0
        self._views: list[Tensor] = []
        self.rows = self.length = 0

    def fits(self, rows: int, length: int) -> bool:
        return rows * length <= self._tokens

    def reshape(self, rows: int, length: int, sources: Tensor | None = None) -> None:
        """Take a new shape, in new memory if it does not fit. Each row is copied from its source, or else is empty."""
        before, self._views = self._views, []
        kept_length = min(length, self.length)
        self._tokens = max(self._tokens, rows * length)
        for index, size in enumerate(self._sizes):
            old = before.pop(0) if before else None  # so that old memory is freed a layer at a time
            kept = None if sources is None or old is None else old[sources, :, :kept_length]
            if len(self._flat[index]) < (needed := self._tokens * self._heads * size):
                self._flat[index] = self._flat[index].new_empty(needed)
            shape = (rows, self._heads, length, size)
            # It is detached so that the compiler does not see it as a view, whose base it would have to check.
            view = self._flat[index][: math.prod(shape)].view(shape).detach().zero_()
            if kept is not None:
                view[:, :, :kept_length] = kept
            self._views.append(view)
        self.rows, self.length = rows, length

    def layers(self, sequences: Tensor, positions: Tensor, mask: TreeMask | Tensor) -> list[FixedCache]:
        pairs = zip(self._views[::2], self._views[1::2], strict=True)
        return [FixedCache(keys, values, sequences, positions, mask) for keys, values in pairs]


class FixedCacheDecoder:
    """Samples completions with a preallocated KV cache, so that each decoding step can be a CUDA graph.

    The cache and the graphs are kept between calls, until `free`.
    """

    def __init__(self, policy: LanguageModel, dtype: torch.dtype) -> None:
        self._policy, self._dtype = policy, dtype
        self._graphs = Graphs(policy.compiler)
        self._held: tuple[_CacheMemory, _Progress] | None = None

    def free(self) -> None:
        self._graphs.clear()
        self._held = None

    @torch.no_grad()
    def generate(
        self, prompts: Sequence[Ids], uniforms: Tensor, temperature: float, truncation: Truncation | None = None
    ) -> tuple[Tensor, Tensor, Columns]:
        """Return the ids, their lengths, and the columns of `Decisions.tokens`, each as wide as `uniforms`."""
        (count, max_tokens), device = uniforms.shape, uniforms.device
        rows = _rows_for(count)
        cache, progress = self._memory(rows, max_tokens, device)
        prompt_lengths = torch.tensor([len(prompt) for prompt in prompts])
        self._reshape(cache, rows, _length_for(int(prompt_lengths.max()) + min(max_tokens, TOKENS_BETWEEN_CHECKS)))

        progress.step.zero_()
        progress.lengths.zero_()
        progress.stopped.zero_()
        progress.uniforms[:count] = uniforms
        progress.sequence.copy_(torch.arange(progress.capacity, device=device))
        progress.position[:count] = upload(prompt_lengths, device) - 1
        progress.keep(upload(padded_rows(count, rows), device), count)
        self._draw(progress, self._read_prompts(cache, prompts), temperature, truncation)
        self._end_at_stop_strings(progress, count, checked=0)

        lengths_by_row = prompt_lengths[padded_rows(count, rows)]
        for made in range(1, max_tokens, TOKENS_BETWEEN_CHECKS):
            live = (~progress.stopped[: cache.rows].cpu()).nonzero()[:, 0]
            if not len(live):
                break
            coming = min(TOKENS_BETWEEN_CHECKS, max_tokens - made)
            rows = _rows_for(len(live))
            length = max(cache.length, _length_for(int(lengths_by_row[live].max()) + made + coming))
            if (rows, length) != (cache.rows, cache.length):
                kept = live[padded_rows(len(live), rows)]
                lengths_by_row, sources = lengths_by_row[kept], upload(kept, device)
                self._reshape(cache, rows, length, sources)
                progress.keep(sources, len(live))
            next_token = partial(self._next_token, cache, progress, temperature, truncation)
            for _ in range(coming):
                self._graphs.replay((rows, length, temperature, truncation), device, next_token)
            self._end_at_stop_strings(progress, count, checked=made)
        columns = {name: column[:count] for name, column in progress.columns.items()}
        return progress.ids[:count], progress.lengths[:count].clone(), columns

    def _end_at_stop_strings(self, progress: _Progress, count: int, checked: int) -> None:
        """Stop the sequences that have written a stop string since their first `checked` tokens, and cut them there."""
        stop_strings = self._policy.stop_strings
        if not stop_strings:
            return
        lengths = progress.lengths[:count].tolist()
        for sequence, ids in enumerate(progress.ids[:count, : max(lengths)].cpu().numpy()):
            if length := stop_strings.length(ids[: lengths[sequence]], checked):
                progress.lengths[sequence] = length
                progress.stopped |= progress.sequence == sequence

    def _memory(self, rows: int, max_tokens: int, device: torch.device) -> tuple[_CacheMemory, _Progress]:
        if self._held is None or self._held[1].capacity < rows or self._held[1].max_tokens != max_tokens:
            self.free()
            columns = ["logprob"] if self._policy.value_head is None else ["logprob", "value"]
            self._held = _CacheMemory(self._policy, self._dtype), _Progress(rows, max_tokens, columns, device)
        return self._held

    def _reshape(self, cache: _CacheMemory, rows: int, length: int, sources: Tensor | None = None) -> None:
        if not cache.fits(rows, length):
            self._graphs.clear()
        cache.reshape(rows, length, sources)

    def _read_prompts(self, cache: _CacheMemory, prompts: Sequence[Ids]) -> Tensor:
        """Read each distinct prompt once, and copy it to its group's rows. Returns each row's last state."""
        device = self._policy.model.device
        distinct = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
        last_states = []
        for part in _in_parts(list(distinct), _PREFILL_TOKENS.get(device.type, _PREFILL_TOKENS["cuda"])):
            row = pack_trees(part, [(0,)] * len(part), device)
            owners = [distinct[prompt] for prompt in part for _ in prompt]
            padding = len(row.ids) - len(owners)
            # Padding is written to the last place of the first row, which is beyond every prompt.
            places = row.positions.clone()
            places[len(owners) :] = cache.length - 1
            sequences = torch.tensor(owners + [0] * padding)
            ids, positions, sequences, places = (
                upload(column, device) for column in (row.ids, row.positions, sequences, places)
            )
            layers = cache.layers(sequences, places, TreeMask.of(row, device))
            states = self._policy.run_layers(ids[None], positions[None], layers)
            last_states.append(states[0, upload(row.predictors, device)])
        numbers = torch.tensor([distinct[prompt] for prompt in prompts])
        sources = upload(numbers[padded_rows(len(prompts), cache.rows)], device)
        cache.reshape(cache.rows, cache.length, sources)
        return torch.cat(last_states)[sources]

    def _next_token(
        self, cache: _CacheMemory, progress: _Progress, temperature: float, truncation: Truncation | None
    ) -> None:
        """Feed each row its last token, and draw another.

        This is the CUDA graph, so it reads nothing from the device.
        """
        position = progress.position[: cache.rows].clone()
        sequences = torch.arange(cache.rows, device=position.device)
        mask = torch.arange(cache.length, device=position.device) <= position[:, None, None, None]
        layers = cache.layers(sequences, position, mask)
        states = self._policy.run_layers(progress.token[: cache.rows, None], position[:, None], layers)
        self._draw(progress, states[:, 0].clone(), temperature, truncation)

    def _draw(self, progress: _Progress, states: Tensor, temperature: float, truncation: Truncation | None) -> None:
        """Draw each row's next token.

        A row that has stopped stays at its position, and what it draws lies beyond its length.
        """
        rows = len(states)
        sequence, stopped = progress.sequence[:rows], progress.stopped[:rows]
        uniforms = progress.uniforms[sequence, progress.step][:, None]
        tokens, columns = head.draw(self._policy, states, uniforms, temperature, truncation)
        progress.ids[sequence, progress.step] = tokens
        for name, column in columns.items():
            progress.columns[name][sequence, progress.step] = column
        going = (~stopped).long()
        progress.lengths.index_add_(0, sequence, going)
        progress.position[:rows].add_(going)
        progress.token[:rows].copy_(tokens)
        stopped.logical_or_((tokens[:, None] == self._policy.get_buffer("stop_ids")).any(1))
        progress.step.add_(1)


def _rows_for(sequences: int) -> int:
    return max(_FEWEST_ROWS, bucket_size(sequences, per_doubling=1))


def _length_for(tokens: int) -> int:
    return max(_SHORTEST_CACHE, bucket_size(tokens, per_doubling=2))


def _in_parts(prompts: Sequence[Ids], most_tokens: int) -> Iterator[list[Ids]]:
    part: list[Ids] = []
    tokens = 0
    for prompt in prompts:
        if part and tokens + len(prompt) > most_tokens:
            yield part
            part, tokens = [], 0
        part.append(prompt)
        tokens += len(prompt)
    yield part
