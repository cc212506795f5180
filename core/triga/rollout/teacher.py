"""A teacher is an engine whose weights never change. Collectors ask it for labels, or for its log-probs."""

from typing import Protocol

import torch
from torch import Tensor

from triga.capabilities import ScoresGivenChunks
from triga.config import EngineConfig
from triga.device import Compute
from triga.policy import Policy
from triga.ragged import Column, Columns, device_of, take
from triga.rollout.engine import HFEngine


class Teacher(Protocol):
    """What a collector asks of a second policy, which labels or scores its decisions.

    Answers come back on the device of `keys` or `chunks`.
    """

    async def label(self, obs: Columns, keys: Tensor) -> Column:
        """Return its likeliest chunk for each observation."""
        ...

    async def score(self, obs: Columns, chunks: Column, temperature: float) -> Tensor:
        """Return its log-prob for each token of these chunks, end to end."""
        ...


class TeacherEngine(HFEngine):
    """The engine that runs a teacher.

    It pauses and sleeps as any engine does, and answers nothing meanwhile.
    """

    def __init__(self, config: EngineConfig, policy: Policy, compute: Compute, microbatch_tokens: int) -> None:
        super().__init__(config, policy, compute)
        self._microbatch_tokens = microbatch_tokens

    async def label(self, obs: Columns, keys: Tensor) -> Column:
        await self._gate.passed()
        return (await self._run(lambda: self._act(obs, keys, 0.0))).chunks

    async def score(self, obs: Columns, chunks: Column, temperature: float) -> Tensor:
        await self._gate.passed()
        return await self._run(lambda: self._score(obs, chunks, temperature))

    @torch.no_grad()
    def _score(self, obs: Columns, chunks: Column, temperature: float) -> Tensor:
        policy, home = self._policy, device_of(chunks)
        device = policy.scoring_device(self._compute.device)
        with self._compute.autocast():
            given = policy.to_device(obs, device), chunks.to(device)
            if isinstance(policy, ScoresGivenChunks):
                inputs = policy.inputs_as_sampled(*given)
            else:
                inputs = policy.encode(*given).inputs
            longest = int(torch.as_tensor(policy.cost(inputs)).max())
            parts = torch.arange(len(chunks)).split(max(1, self._microbatch_tokens // longest))
            scores = [policy(take(inputs, rows), temperature, False)["logprob"].values for rows in parts]
        return torch.cat(scores).to(home)
