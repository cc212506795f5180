"""Decoding on a cache at fixed addresses, with one CUDA graph for each token, and rows that can be refilled.

A graph is for one number of sequences and one length of cache. Both come from a short ladder of sizes. Every few
tokens the host looks at which sequences have stopped, and moves to fewer rows or a longer cache if that is due.
Where nothing is compiled, the ladders have finer steps.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from triga.compilation.graphs import Graphs
from triga.compilation.padding import bucket_size, padded_rows, round_up
from triga.device import upload
from triga.ragged import Columns, take
from triga.truncation import Truncation
from triga_reasoning.model import head
from triga_reasoning.model.attention import FixedCache
from triga_reasoning.model.packing import Ids
from triga_reasoning.model.protocol import LanguageModel
from triga_reasoning.model.tree import TreeMask, pack_trees

TOKENS_BETWEEN_CHECKS = 8
_FEWEST_ROWS = 8
_SHORTEST_CACHE = 128
_PLAIN_LENGTH_MULTIPLE = 32
_PREFILL_TOKENS = {"cpu": 2048, "cuda": 16384}
"""The most prompt tokens in one forward pass. A CPU's attention costs the square of it."""


class Sampling(NamedTuple):
    """How a row's tokens are drawn."""

    temperature: float
    truncation: Truncation | None = None


class Written(NamedTuple):
    """What a sequence has sampled so far, on the host."""

    ids: Tensor
    columns: Columns
    """The columns of `Decisions.tokens`."""


class _Progress:
    """What a token's graph reads and writes besides the cache, for up to `capacity` sequences.

    `token`, `position`, `stopped` and `sequence` have an entry for each row of the cache. The other tensors have a row
    for each sequence, and a last one for the cache's filler rows. A row that has stopped writes beyond its length.
    """

    def __init__(self, capacity: int, max_tokens: int, columns: Sequence[str], device: torch.device) -> None:
        zeros = partial(torch.zeros, device=device)
        self.capacity, self.max_tokens = capacity, max_tokens
        self.token = zeros(capacity, dtype=torch.int64)
        self.position = zeros(capacity, dtype=torch.int64)
        self.stopped = zeros(capacity, dtype=torch.bool)
        self.sequence = zeros(capacity, dtype=torch.int64)
        self.uniforms = zeros(capacity + 1, max_tokens + 1, dtype=torch.float64)
        self.lengths = zeros(capacity + 1, dtype=torch.int64)
        self.ids = zeros(capacity + 1, max_tokens + 1, dtype=torch.int64)
        self.columns = {name: zeros(capacity + 1, max_tokens + 1, dtype=torch.float32) for name in columns}

    def keep(self, rows: Tensor) -> None:
        """Bring these rows to the front, and make all the others fillers."""
        for column, filler in (
            (self.token, 0),
            (self.position, 0),
            (self.stopped, True),
            (self.sequence, self.capacity),
        ):
            column[: len(rows)] = column[rows]
            column[len(rows) :].fill_(filler)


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

    def reshape(self, rows: int, length: int, sources: Tensor) -> None:
        """Take a new shape, in new memory if it does not fit. Its first rows are copied from these old ones."""
        before, self._views = self._views, []
        kept_length = min(length, self.length)
        self._tokens = max(self._tokens, rows * length)
        for index, size in enumerate(self._sizes):
            old = before.pop(0) if before else None  # so that old memory is freed a layer at a time
            kept = old[sources, :, :kept_length] if old is not None and len(sources) else None
            if len(self._flat[index]) < (needed := self._tokens * self._heads * size):
                self._flat[index] = self._flat[index].new_empty(needed)
            shape = (rows, self._heads, length, size)
            # It is detached so that the compiler does not see it as a view, whose base it would have to check.
            view = self._flat[index][: math.prod(shape)].view(shape).detach().zero_()
            if kept is not None:
                view[: len(sources), :, :kept_length] = kept
            self._views.append(view)
        self.rows, self.length = rows, length

    def clear_rows(self, rows: Tensor) -> None:
        """Empty some rows. A NaN that a sequence left behind would spoil the next, even where it is masked."""
        for view in self._views:
            view.index_fill_(0, rows, 0)

    def copy_rows(self, targets: Tensor, sources: Tensor, length: int) -> None:
        for view in self._views:
            view[targets, :, :length] = view[sources, :, :length]

    def layers(self, sequences: Tensor, positions: Tensor, mask: TreeMask | Tensor) -> list[FixedCache]:
        pairs = zip(self._views[::2], self._views[1::2], strict=True)
        return [FixedCache(keys, values, sequences, positions, mask) for keys, values in pairs]


class FixedCacheDecoder:
    """A decoder that samples completions with a preallocated KV cache, so that each decoding step can be a CUDA graph.

    The caller numbers its sequences below the capacity, and may `add` one whenever a number is free. The cache and the
    graphs are kept until `free`.
    """

    def __init__(self, policy: LanguageModel, dtype: torch.dtype) -> None:
        self._policy, self._dtype = policy, dtype
        self._graphs = Graphs(policy.compiler)
        self._held: tuple[_CacheMemory, _Progress] | None = None
        self._row_of: dict[int, int] = {}
        """The cache's row for each sequence that has not stopped."""
        self._prompt_lengths: dict[int, int] = {}
        self._made: dict[int, int] = {}
        """The tokens that each of those has sampled."""

    @property
    def live(self) -> Collection[int]:
        """The sequences that have not stopped."""
        return self._row_of.keys()

    @property
    def _memory(self) -> tuple[_CacheMemory, _Progress]:
        assert self._held
        return self._held

    def free(self) -> None:
        self._graphs.clear()
        self._held = None

    @torch.no_grad()
    def generate(
        self, prompts: Sequence[Ids], uniforms: Tensor, temperature: float, truncation: Truncation | None = None
    ) -> tuple[Tensor, Tensor, Columns]:
        """Return the ids, their lengths, and the columns of `Decisions.tokens`, each as wide as `uniforms`."""
        (count, max_tokens), sampling = uniforms.shape, Sampling(temperature, truncation)
        self.start(count, max_tokens)
        self.add(range(count), prompts, uniforms, sampling)
        is_plain = not self._policy.compiler.enabled
        while self.live:  # Looking for stops makes a GPU wait, and costs a CPU nothing.
            self.decode(sampling, 1 if is_plain and uniforms.is_cpu else TOKENS_BETWEEN_CHECKS)
        _, progress = self._memory
        if is_plain:  # No graph needs the cache to stay.
            self.free()
        columns = {name: column[:count, :max_tokens] for name, column in progress.columns.items()}
        return progress.ids[:count, :max_tokens], progress.lengths[:count].clone(), columns

    def start(self, capacity: int, max_tokens: int) -> None:
        """Forget all sequences, and make room for this many."""
        rows = self._rows_for(capacity)
        if self._held is None or self._held[1].capacity < rows or self._held[1].max_tokens != max_tokens:
            self.free()
            columns = ["logprob"] if self._policy.value_head is None else ["logprob", "value"]
            progress = _Progress(rows, max_tokens, columns, self._policy.model.device)
            self._held = _CacheMemory(self._policy, self._dtype), progress
        self._row_of.clear()

    def add(
        self,
        sequences: Sequence[int],
        prompts: Sequence[Ids],
        uniforms: Tensor,
        sampling: Sampling,
        earlier: Mapping[int, Written] | None = None,
    ) -> None:
        """Read these prompts into free rows, and draw a token for each. Some may go on from `earlier` tokens."""
        cache, progress = self._memory
        device, contexts = progress.token.device, list(prompts)
        numbers = upload(torch.tensor(sequences), device)
        for index, sequence in enumerate(sequences):
            self._prompt_lengths[sequence], self._made[sequence] = len(prompts[index]), 0
            if earlier and (written := earlier.get(sequence)):
                contexts[index] += tuple(written.ids.tolist())
                self._restore(sequence, written)
        rows = self._make_room(sequences, may_shorten=True)
        self._row_of |= zip(sequences, rows, strict=True)
        made = [self._made[sequence] for sequence in sequences]
        places, lengths, positions = upload(torch.tensor([rows, made, [len(each) - 1 for each in contexts]]), device)
        progress.uniforms[numbers, : progress.max_tokens] = uniforms
        progress.lengths[numbers] = lengths
        progress.sequence[places] = numbers
        progress.position[places] = positions
        progress.stopped.index_fill_(0, places, False)

        cache.clear_rows(places)
        states = self._read_prompts(cache, contexts, rows)
        # A single row would be compiled apart.
        padded = upload(padded_rows(len(rows), self._rows_for(len(rows))), device)
        tokens, columns = self._draw(progress, places[padded], states[padded], sampling)
        self._record(progress, places, tokens[: len(rows)], take(columns, slice(len(rows))))
        self._retire(sequences, new_tokens=1)

    def decode(self, sampling: Sampling, tokens: int = TOKENS_BETWEEN_CHECKS) -> None:
        """Sample a few more tokens for each live sequence, and find those that have stopped."""
        cache, progress = self._memory
        self._make_room(())
        coming = min(tokens, progress.max_tokens - min(self._made[sequence] for sequence in self.live))
        next_token = partial(self._next_token, cache, progress, sampling)
        for _ in range(coming):
            self._graphs.replay((cache.rows, cache.length, sampling), progress.token.device, next_token)
        self._retire(list(self.live), coming)

    def written(self, sequences: Sequence[int]) -> list[Written]:
        _, progress = self._memory
        numbers = upload(torch.tensor(sequences, dtype=torch.int64), progress.ids.device)
        lengths = progress.lengths[numbers].tolist()
        table = {"ids": progress.ids, **progress.columns}
        table = {name: column[numbers, : max(lengths, default=0)].cpu() for name, column in table.items()}
        rows = ({name: column[row, :length] for name, column in table.items()} for row, length in enumerate(lengths))
        return [Written(row.pop("ids"), row) for row in rows]

    def _restore(self, sequence: int, written: Written) -> None:
        _, progress = self._memory
        length = self._made[sequence] = len(written.ids)
        progress.ids[sequence, :length] = upload(written.ids, progress.ids.device)
        for name, column in written.columns.items():
            progress.columns[name][sequence, :length] = upload(column, progress.ids.device)

    def _make_room(self, joining: Sequence[int], *, may_shorten: bool = False) -> list[int]:
        """Give the cache the shape that the next tokens need, and return a free row for each joining sequence."""
        cache, progress = self._memory
        needed = max(
            self._prompt_lengths[sequence] + min(progress.max_tokens, self._made[sequence] + TOKENS_BETWEEN_CHECKS)
            for sequence in (*self.live, *joining)
        )
        rows, length = self._rows_for(len(self.live) + len(joining)), self._length_for(needed)
        # Moving the cache costs a copy of it, so it is shortened only if that gains much.
        if self.live and not (may_shorten and 2 * length <= cache.length):
            length = max(length, cache.length)
        if (rows, length) != (cache.rows, cache.length) or not self.live:
            if not cache.fits(rows, length):
                self._graphs.clear()
            kept = upload(torch.tensor(list(self._row_of.values()), dtype=torch.int64), progress.token.device)
            if (rows, length) != (cache.rows, cache.length):
                cache.reshape(rows, length, kept)
            progress.keep(kept)
            self._row_of = {sequence: row for row, sequence in enumerate(self._row_of)}
        return sorted(set(range(rows)) - set(self._row_of.values()))[: len(joining)]

    def _retire(self, sequences: Sequence[int], new_tokens: int) -> None:
        """Free the rows of those that have stopped, among sequences that have just had their turn at `new_tokens`."""
        cache, progress = self._memory
        is_stopped = progress.stopped[: cache.rows].cpu().tolist()
        stopped = {sequence for sequence in sequences if is_stopped[self._row_of[sequence]]}
        if stop_strings := self._policy.stop_strings:
            for sequence, written in zip(sequences, self.written(sequences), strict=True):
                if length := stop_strings.length(written.ids.tolist(), checked=self._made[sequence]):
                    progress.lengths[sequence] = length
                    stopped.add(sequence)
        for sequence in sequences:
            self._made[sequence] += new_tokens
        stopped |= {sequence for sequence in sequences if self._made[sequence] >= progress.max_tokens}
        if stopped:
            rows = upload(torch.tensor([self._row_of.pop(sequence) for sequence in stopped]), progress.token.device)
            progress.stopped.index_fill_(0, rows, True)
            progress.sequence.index_fill_(0, rows, progress.capacity)

    def _read_prompts(self, cache: _CacheMemory, prompts: Sequence[Ids], rows: Sequence[int]) -> Tensor:
        """Read each distinct prompt once, and copy it to the rows of its repeats. Returns each one's last state."""
        device = self._policy.model.device
        first_rows: dict[Ids, int] = {}
        sources = [first_rows.setdefault(prompt, row) for prompt, row in zip(prompts, rows, strict=True)]
        last_states = []
        for part in _in_parts(list(first_rows), _PREFILL_TOKENS.get(device.type, _PREFILL_TOKENS["cuda"])):
            packed = pack_trees(part, [(0,)] * len(part), device)
            owners = [first_rows[prompt] for prompt in part for _ in prompt]
            padding = len(packed.ids) - len(owners)
            # Padding is written to the last place of the first new row, which is beyond every prompt.
            places = packed.positions.clone()
            places[len(owners) :] = cache.length - 1
            owner_rows = torch.tensor(owners + [rows[0]] * padding)
            ids, positions, owner_rows, places = (
                upload(column, device) for column in (packed.ids, packed.positions, owner_rows, places)
            )
            mask = TreeMask.of(packed, device, self._dtype, compiled=self._policy.compiler.enabled)
            layers = cache.layers(owner_rows, places, mask)
            states = self._policy.run_layers(ids[None], positions[None], layers)
            last_states.append(states[0, upload(packed.predictors, device)])
        if repeats := [(row, source) for row, source in zip(rows, sources, strict=True) if row != source]:
            targets, originals = upload(torch.tensor(repeats).T, device)
            cache.copy_rows(targets, originals, max(map(len, prompts)))
        numbers = {prompt: number for number, prompt in enumerate(first_rows)}
        return torch.cat(last_states)[upload(torch.tensor([numbers[prompt] for prompt in prompts]), device)]

    def _next_token(self, cache: _CacheMemory, progress: _Progress, sampling: Sampling) -> None:
        """Feed each row its last token, and draw another.

        This is the CUDA graph, so it reads nothing from the device.
        """
        position = progress.position[: cache.rows].clone()
        every_row = torch.arange(cache.rows, device=position.device)
        mask = torch.arange(cache.length, device=position.device) <= position[:, None, None, None]
        layers = cache.layers(every_row, position, mask)
        states = self._policy.run_layers(progress.token[: cache.rows, None], position[:, None], layers)
        rows = slice(cache.rows)
        self._record(progress, rows, *self._draw(progress, rows, states[:, 0].clone(), sampling))

    def _draw(
        self, progress: _Progress, rows: Tensor | slice, states: Tensor, sampling: Sampling
    ) -> tuple[Tensor, Columns]:
        sequence = progress.sequence[rows]
        uniforms = progress.uniforms[sequence, progress.lengths[sequence]][:, None]
        return head.draw(self._policy, states, uniforms, *sampling)

    def _record(self, progress: _Progress, rows: Tensor | slice, tokens: Tensor, columns: Columns) -> None:
        """Add a token to each of these rows. One that has stopped keeps its position and its length."""
        sequence, stopped = progress.sequence[rows], progress.stopped[rows]
        length = progress.lengths[sequence]
        progress.ids[sequence, length] = tokens
        for name, column in columns.items():
            progress.columns[name][sequence, length] = column
        going = (~stopped).long()
        progress.lengths.index_add_(0, sequence, going)
        progress.position[rows] = progress.position[rows] + going
        progress.token[rows] = tokens
        is_stop_token = (tokens[:, None] == self._policy.get_buffer("stop_ids")).any(1)
        progress.stopped[rows] = stopped | is_stop_token | (length + going >= progress.max_tokens)

    def _rows_for(self, sequences: int) -> int:
        if not self._policy.compiler.enabled:
            return bucket_size(sequences, per_doubling=8)
        return max(_FEWEST_ROWS, bucket_size(sequences, per_doubling=1))

    def _length_for(self, tokens: int) -> int:
        if not self._policy.compiler.enabled:
            return bucket_size(round_up(tokens, _PLAIN_LENGTH_MULTIPLE), per_doubling=8)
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
