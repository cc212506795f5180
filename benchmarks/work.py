"""The work that Triga and its peers both do. This file runs in both venvs."""

import json
import sys
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE, NEW_TOKENS, GRPO_STEPS = 4, 8, 64, 2
"""The first step warms up, and is not counted."""
ARITHMETIC_TARGET, ARITHMETIC_EVERY = 0.85, 5

TASK, CONTROL, EPISODE = "PushCube-v1", "pd_joint_delta_pos", 50
ENVS, HORIZON, MINIBATCH, EPOCHS, WIDTH, PPO_STEPS = 8, 250, 250, 10, 64, 5
COLLECTING_ENVS = 128
PUSH_TARGET, PUSH_EVERY, PUSH_EPISODES = 0.9, 10_000, 50
"""Environment steps between evaluations, and the episodes in each."""


class Trial(NamedTuple):
    device: str
    seed: int
    data: Path
    """Holds gsm8k.jsonl, min_train.jsonl and min_test.jsonl."""

    def rows(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.data / f"{name}.jsonl").read_text().splitlines()]


def reward(solution_str: str, **_: Any) -> float:
    """It differs between any two completions, so no group is flat."""
    return zlib.crc32(solution_str.encode()) / 2**32


def answer(measures: Mapping[str, Callable[[Trial], float]]) -> None:
    """Take the measurement that the command line names, and print it for compare.py."""
    name, device, seed, data = sys.argv[1:]
    print(f"\nresult {measures[name](Trial(device, int(seed), Path(data)))}")
