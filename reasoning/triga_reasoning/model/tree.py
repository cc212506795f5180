"""One row that holds each prompt once, followed by its completions, and its attention mask."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from triga.compilation.padding import round_up
from triga.device import upload
from triga_reasoning.model.packing import Ids

BLOCK = 128
"""FlexAttention skips or computes squares of this many tokens a side."""
_QUERIES_AT_ONCE = {"cpu": 256, "cuda": 2048}
"""Without FlexAttention, this many queries attend together to the keys that any of them sees."""


class TreeRow(NamedTuple):
    """A micro-batch as one row, which holds each prompt once, followed by its completions.

    The prompt `a b` with the completions `x y .` and `z .` is laid out so, if the row is padded to 7 tokens:

        index      0 1 2 3 4 5 6
        ids        a b x y z 0 0
        positions  0 1 2 3 2 0 0
        ends       5 5 4 4 5 6 7
        predictors 1 2 3, 1 4

    A completion's last token predicts nothing, and is left out. A token is seen by itself and by those after it, up
    to its end. So `z` sees `a b z`, and padding sees only itself. All are on the host.
    """

    ids: Tensor
    positions: Tensor
    ends: Tensor
    predictors: Tensor
    """[completion tokens]: the index of the token whose output predicts each."""


def padded_width(tokens: int, device: torch.device) -> int:
    """Return the width to which a packed row is padded.

    A row of a single block would be compiled apart, so a GPU's has at least two. A CPU's kernel has no blocks.
    """
    return round_up(tokens, 8) if device.type == "cpu" else max(2 * BLOCK, round_up(tokens, BLOCK))


def pack_trees(prompts: Sequence[Ids], completions: Sequence[Ids], device: torch.device) -> TreeRow:
    """Pack prompts and their completions into one row, as trees.

    A prompt that repeats stands in the row once, and so does a completion that repeats under it.
    """
    trees: dict[Ids, dict[Ids, list[int]]] = {}
    for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        trees.setdefault(prompt, {}).setdefault(completion[:-1], []).append(number)

    ids: list[int] = []
    positions: list[int] = []
    ends: list[int] = []
    predictors: dict[int, list[int]] = {}
    for prompt, branches in trees.items():
        ids += prompt
        positions += range(len(prompt))
        ends += [len(ids) + sum(map(len, branches))] * len(prompt)
        prompts_last = len(ids) - 1
        for branch, numbers in branches.items():
            start = len(ids)
            ids += branch
            positions += range(len(prompt), len(prompt) + len(branch))
            ends += [len(ids)] * len(branch)
            predictors |= dict.fromkeys(numbers, [prompts_last, *range(start, len(ids))])  # noqa: RUF024

    padding = range(len(ids), padded_width(len(ids), device))
    ids += [0] * len(padding)
    positions += [0] * len(padding)
    ends += [index + 1 for index in padding]
    in_order = [index for number in range(len(prompts)) for index in predictors[number]]
    return TreeRow(*map(torch.tensor, (ids, positions, ends, in_order)))


class _Spans(NamedTuple):
    """A row's queries in runs, each with the keys that any of them sees."""

    keys: Tensor | None
    """The indices of each run's keys, end to end. It is None for a row that is one plain sequence."""
    biases: list[Tensor]
    """For each run, [queries, keys]: what is added to their scores."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if self.keys is None:
            return _attend(query, key, value, None, scale)
        query_counts, key_counts = zip(*(bias.shape for bias in self.biases), strict=True)
        keys, values = (part.index_select(2, self.keys).split(key_counts, 2) for part in (key, value))
        runs = zip(query.split(query_counts, 2), keys, values, self.biases, strict=True)
        return torch.cat([_attend(*run, scale).transpose(1, 2) for run in runs], 1).transpose(1, 2)


class TreeMask(NamedTuple):
    """Who attends to whom in a `TreeRow`.

    For compiled code it holds only tensors, so that one graph serves every row.
    """

    ends: Tensor
    blocks: tuple[Tensor, ...]
    """The tables of a `BlockMask`, in the order of its arguments. There are none where FlexAttention is not used."""
    spans: _Spans | None = None
    """For code that is not compiled."""

    @classmethod
    def of(cls, row: TreeRow, device: torch.device, dtype: torch.dtype, *, compiled: bool) -> "TreeMask":
        ends = upload(row.ends, device)
        if not compiled:
            return cls(ends, (), _spans(row, ends, dtype))
        tables = block_tables(row.ends) if device.type != "cpu" else ()
        return cls(ends, tuple(upload(table, device) for table in tables))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attend within a packed row of trees. Query, key and value are [1, heads, tokens, size].

        A CPU has no backward pass for FlexAttention, so its compiled code fills in a dense mask.
        """
        ends, width = self.ends, query.shape[2]

        def is_visible(batch: Any, head: Any, query_index: Tensor, key_index: Tensor) -> Tensor:
            return _sees(query_index, key_index, ends)

        if self.blocks and torch.compiler.is_compiling():
            mask = BlockMask((width, width), *self.blocks, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=is_visible)  # type: ignore[misc, arg-type]
            return flex_attention(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)
        if self.spans:
            return self.spans.attend(query, key, value, scale)
        index = torch.arange(width, device=query.device)
        return _attend(query, key, value, _sees(index[:, None], index, ends), scale)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Without a mask, attention is causal."""
    if not query.is_cpu:  # With shared heads and a mask, a GPU could fall back to a kernel that holds every score.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    options = {"is_causal": mask is None, "enable_gqa": query.shape[1] != key.shape[1]}
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, **options)


def _sees(query_index: Tensor, key_index: Tensor, ends: Tensor) -> Tensor:
    return (key_index <= query_index) & (query_index < ends[key_index])


def _spans(row: TreeRow, ends_on_device: Tensor, dtype: torch.dtype) -> _Spans:
    """Divide a row's attention, so that it costs about what its sequences would cost apart."""
    device, width, last = ends_on_device.device, len(row.ends), int(row.predictors.max())
    if row.positions[last] == last:
        return _Spans(None, [])
    step, keys, biases = _QUERIES_AT_ONCE.get(device.type, _QUERIES_AT_ONCE["cuda"]), [], []
    for start in range(0, width, step):
        stop = min(start + step, width)
        keys.append(upload((row.ends[:stop] > start).nonzero()[:, 0], device))
        is_seen = _sees(torch.arange(start, stop, device=device)[:, None], keys[-1], ends_on_device)
        biases.append(torch.where(is_seen, 0, -torch.inf).to(dtype))
    return _Spans(torch.cat(keys), biases)


def block_tables(ends: Tensor) -> tuple[Tensor, ...]:
    """List the squares of the mask that are partly and wholly seen, by queries and then by keys, without making it."""
    by_block = ends.view(-1, BLOCK)
    keys = torch.arange(len(by_block))
    queries = keys[:, None]
    any_seen = (keys <= queries) & (by_block.amax(1) > queries * BLOCK)
    all_seen = (keys < queries) & (by_block.amin(1) >= (queries + 1) * BLOCK)
    partly_seen = any_seen & ~all_seen
    tables = []
    for chosen in (partly_seen, all_seen, partly_seen.T, all_seen.T):
        counts = chosen.sum(1)
        chosen_first = chosen.int().argsort(dim=1, descending=True, stable=True)
        tables += [counts, chosen_first]
    return tuple(table.int().contiguous()[None, None] for table in tables)
