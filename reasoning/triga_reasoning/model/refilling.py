"""Continuous batching for the `hf` engine: a waiting prompt takes the row of a completion as soon as that ends."""

from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from triga import seeds
from triga.capabilities import Request
from triga.device import upload
from triga.policy import Decisions
from triga.ragged import Ragged, concat
from triga_reasoning.model.fixed_decoding import FixedCacheDecoder, Sampling, Written
from triga_reasoning.model.packing import Ids


@dataclass
class _Completion:
    """One row of a request."""

    request: Request
    prompt: Ids
    key: Tensor
    written: Written | None = None
    """Its tokens, as of when it last left the decoder."""
    versions: list[int] = field(default_factory=list)
    is_whole: bool = False


class RefillingBatcher:
    """A `Batcher` that gives each finished row of the decoder to a waiting prompt.

    After an interruption, a completion's prompt and tokens are read again, with the new weights.
    """

    def __init__(self, decoder: FixedCacheDecoder, max_tokens: int, most_decisions: int, device: torch.device) -> None:
        self._decoder, self._max_tokens, self._most_decisions = decoder, max_tokens, most_decisions
        self._device = device
        self._unanswered: dict[int, list[_Completion]] = {}
        self._waiting: deque[_Completion] = deque()
        self._running: dict[int, _Completion] = {}
        """The completions in the decoder, by their numbers there."""
        self._sampling, self._version = Sampling(1.0), 0

    def __len__(self) -> int:
        return len(self._unanswered)

    def add(self, request: Request) -> None:
        rows = zip(request.obs["prompt"].tuples(), request.keys.cpu(), strict=True)
        self._unanswered[request.ticket] = [_Completion(request, prompt, key) for prompt, key in rows]
        self._waiting += self._unanswered[request.ticket]

    def advance(self, version: int) -> dict[int, Decisions]:
        self._version = version
        self._refill()
        if self._decoder.live:
            self._decoder.decode(self._sampling)
        ended = self._take_out([number for number in self._running if number not in self._decoder.live])
        for completion in ended:
            completion.is_whole = True
        tickets = dict.fromkeys(completion.request.ticket for completion in ended)
        whole = [ticket for ticket in tickets if all(each.is_whole for each in self._unanswered[ticket])]
        return {ticket: _decisions(self._unanswered.pop(ticket)) for ticket in whole}

    def interrupt(self) -> None:
        self._waiting.extendleft(reversed(self._take_out(list(self._running))))

    def _refill(self) -> None:
        if not self._running:
            self._decoder.start(self._most_decisions, self._max_tokens)
            self._sampling = Sampling(self._waiting[0].request.temperature)
        joining: dict[int, _Completion] = {}
        for number in (number for number in range(self._most_decisions) if number not in self._running):
            if not self._waiting or self._waiting[0].request.temperature != self._sampling.temperature:
                break
            joining[number] = self._waiting.popleft()
        if joining:
            keys = upload(torch.stack([each.key for each in joining.values()]), self._device)
            prompts = [each.prompt for each in joining.values()]
            earlier = {number: each.written for number, each in joining.items() if each.written}
            self._decoder.add(list(joining), prompts, seeds.uniform(keys, self._max_tokens), self._sampling, earlier)
            self._running |= joining

    def _take_out(self, numbers: list[int]) -> list[_Completion]:
        completions = [self._running.pop(number) for number in numbers]
        for completion, written in zip(completions, self._decoder.written(numbers) if numbers else (), strict=True):
            completion.written = written
            completion.versions += [self._version] * (len(written.ids) - len(completion.versions))
        return completions


def _decisions(completions: list[_Completion]) -> Decisions:
    written = [each.written for each in completions if each.written]
    lengths = torch.tensor([len(each.ids) for each in written])
    chunks = Ragged.of(torch.cat([each.ids for each in written]), lengths)
    versions = torch.tensor([version for each in completions for version in each.versions])
    tokens = concat(each.columns for each in written) | {"version": versions}
    return Decisions(chunks, completions[0].request.obs | {"completion": chunks}, lengths, tokens, int(versions.min()))
