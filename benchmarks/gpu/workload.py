"""The inputs that both sides get. Each is a function of the call's number alone. This file runs in both venvs."""

import math
from typing import NamedTuple

import numpy as np

from gpu.job import Job

SPREAD = 1 / 8
"""A call's lengths are shifted together by up to this share, and each row's by up to as much again."""
WORDS = ("pick", "up", "the", "black", "bowl", "between", "plate", "and", "place", "it", "on", "top", "of", "table")
"""Each is one token for the language model's tokenizer."""

FRAME_SHAPE = (256, 256, 3)
INSTRUCTION_BYTES = 80
ACTION_DIMS = 7
OFT_CHUNK = 8
LORA_RANK = 32


class Call(NamedTuple):
    number: int
    is_warmup: bool
    shift: float
    """From -1 to 1, how long this call's rows are among all calls'."""

    def generator(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.number, stream])

    def lengths(self, count: int, typical: int) -> list[int]:
        """Return lengths around `typical`. Around 128 they lie in 96 to 128 at a shift of -1, and 128 to 160 at 1."""
        jitter = self.generator(typical).uniform(-1, 1, count)
        scales = 1 + SPREAD * (self.shift + jitter)
        return [round(typical * scale) for scale in scales.tolist()]


def longest(typical: int) -> int:
    """Return the most that `Call.lengths` can give."""
    return math.ceil(typical * (1 + 2 * SPREAD))


def calls(job: Job, timed: int = 8) -> list[Call]:
    """Return warm-up calls that sweep from long rows to short ones, and then timed calls with other lengths."""
    warmup_shifts = np.linspace(1, -1, job.size(5, tiny=2)).tolist()
    timed_shifts = np.linspace(-0.9, 0.9, job.size(timed, tiny=2))
    shuffled = np.random.default_rng(0).permutation(timed_shifts).tolist()
    shifts = [*warmup_shifts, *shuffled]
    return [Call(number, number < len(warmup_shifts), shift) for number, shift in enumerate(shifts)]


def frames(call: Call, rows: int, camera: int = 0) -> np.ndarray:
    """Return [rows, 256, 256, 3] bytes, in flat squares as a rendered scene has flat surfaces."""
    height, width, channels = FRAME_SHAPE
    squares = call.generator(camera).integers(0, 256, (rows, height // 16, width // 16, channels), dtype=np.uint8)
    return squares.repeat(16, axis=1).repeat(16, axis=2)


def instructions(call: Call, rows: int) -> list[str]:
    """Return instructions about as long as LIBERO's."""
    generator = call.generator(0)
    return [" ".join(generator.choice(WORDS, length))[:length] for length in call.lengths(rows, INSTRUCTION_BYTES)]


class TextSizes(NamedTuple):
    groups: int
    group_size: int
    prompt_tokens: int
    completion_tokens: int

    @classmethod
    def of(cls, job: Job, groups: int = 16, completion_tokens: int = 256) -> "TextSizes":
        return cls(
            groups=job.size(groups, tiny=2),
            group_size=job.size(8, tiny=2),
            prompt_tokens=job.size(128, tiny=16),
            completion_tokens=job.size(completion_tokens, tiny=8),
        )

    @property
    def rows(self) -> int:
        return self.groups * self.group_size


def prompts(call: Call, sizes: TextSizes) -> list[list[int]]:
    """Return each row's token ids. The rows of a group share their prompt."""
    distinct = _token_ids(call.generator(0), call.lengths(sizes.groups, sizes.prompt_tokens))
    return [prompt for prompt in distinct for _ in range(sizes.group_size)]


def completions(call: Call, sizes: TextSizes) -> list[list[int]]:
    """Return each row's token ids, to train on."""
    return _token_ids(call.generator(1), call.lengths(sizes.rows, sizes.completion_tokens))


def rewards(call: Call, rows: int) -> np.ndarray:
    """Return rewards that all differ, so that no row has an advantage of zero and can be skipped."""
    return call.generator(2).uniform(0, 1, rows).astype(np.float32)


def questions(job: Job, sizes: TextSizes) -> list[str]:
    """Return the prompts of a whole GRPO run as text, with a step's worth for each call, in order."""
    texts = []
    for call in calls(job):
        generator = call.generator(0)
        for length in call.lengths(sizes.groups, sizes.prompt_tokens):
            texts.append(" ".join(generator.choice(WORDS, length)))
    return texts


def _token_ids(generator: np.random.Generator, lengths: list[int]) -> list[list[int]]:
    """The range holds none of the tokenizer's special tokens."""
    return [generator.integers(100, 40_000, length).tolist() for length in lengths]
