"""The replay buffer, and the transitions that it gives, against episodes that can be worked out by hand."""

import asyncio

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from toy import Count
from triga import UserError
from triga.algorithms.transitions import TransitionBuffer
from triga.config import HFEngineConfig
from triga.config.algorithm import Collecting
from triga.device import Compute
from triga.ragged import Ragged
from triga.rollout.collector import Collector
from triga.rollout.engine import HFEngine
from triga.training.replay import ReplayBuffer
from triga_embodied.config import MLPConfig
from triga_embodied.policies.mlp import MLP
from triga_envs.host.rules import Rules
from walk import InlineEnv

GAMMA = 0.5


def batches(seeds, chunk, turns, count):
    """Episode n has seeds[n], as long as those last. `Count` observes (seed, steps), and pays the step's number."""
    env = InlineEnv(Count, 2, Rules(chunk))
    policy = MLP(MLPConfig(width=4, squash=True), env.spec, critic=False)
    engine = HFEngine(HFEngineConfig(), policy, Compute(torch.device("cpu"), torch.float32))
    collector = Collector(env, engine, range(2), 2, Collecting(final_observations=True))

    def schedule(numbers):
        chosen = torch.tensor(seeds)[numbers % len(seeds)]
        return {"number": numbers, "group": numbers, "task": 0 * numbers, "seed": chosen, "key": numbers}

    async def collect():
        return [await collector.advance(schedule, turns, 1.0) for _ in range(count)]

    return asyncio.run(collect())


def check(transitions, chunk):
    for row, (seed, steps) in enumerate(transitions.inputs["state"].long().tolist()):
        after = min(steps + chunk, seed % 100)
        assert after > steps, "a final observation is no transition"
        assert transitions.rewards[row] == sum(
            GAMMA**n * reward for n, reward in enumerate(range(steps + 1, after + 1))
        )
        terminates = seed < 100 and after == seed
        assert transitions.discounts[row] == (0 if terminates else GAMMA ** (after - steps))
        assert terminates or transitions.next_inputs["state"][row].tolist() == [seed, after]


episode_seeds = st.lists(st.sampled_from([1, 2, 5, 7, 101, 102, 105, 107]), min_size=1, max_size=5)


@settings(max_examples=25)
@given(episode_seeds, st.integers(1, 3), st.integers(1, 4))
def test_every_transition_is_right_and_each_observation_is_held_once(seeds, chunk, turns):
    buffer, collected = TransitionBuffer(0.01, GAMMA), batches(seeds, chunk, turns, 6)
    whole = sum(map(buffer.add, collected))
    decisions = 6 * 2 * turns
    truncated = sum(int((batch.episodes.end == 2).sum()) for batch in collected)
    assert len(buffer.rows) == decisions + truncated
    assert whole == decisions - int((collected[-1].episodes.end == 0).sum())
    drawn = buffer.sample(40 * whole, torch.Generator().manual_seed(0))
    assert len(drawn.inputs["chunk"].flatten(1).unique(dim=0)) == whole
    check(drawn.sliced(slice(100)), chunk)


def test_a_full_buffer_keeps_its_limit_and_only_right_transitions():
    buffer = TransitionBuffer(1500e-9, GAMMA)
    for batch in batches([7, 105, 2], 2, 3, 20):
        buffer.add(batch)
        check(buffer.sample(30, torch.Generator().manual_seed(0)), 2)
        assert buffer.rows.nbytes <= 1500
    assert buffer.rows.start > len(buffer.rows) == buffer.rows.capacity


def test_the_parts_of_an_episode_are_not_joined_across_a_gap():
    first, _, third = batches([50], 1, 2, 3)
    buffer = TransitionBuffer(0.01, GAMMA)
    assert buffer.add(first) + buffer.add(third) == 4
    check(buffer.sample(100, torch.Generator().manual_seed(0)), 1)


def rows(start, stop):
    numbers = torch.arange(start, stop)
    return {"number": numbers, "words": Ragged.of(numbers.repeat_interleave(numbers % 3), numbers % 3)}


def holding(count):
    return ReplayBuffer((count + 0.5) * (8 + 8 + 8 * 512) / 1e9)


def contents(buffer):
    held = buffer.rows(torch.arange(buffer.start, buffer.stop))
    assert held["words"].tuples() == rows(buffer.start, buffer.stop)["words"].tuples()
    return held["number"].tolist()


def save(buffer, folder):
    folder.mkdir()
    buffer.save(folder)
    return {path.name: path.stat().st_ino for path in folder.glob("replay/*.safetensors")}


def restored(folder, count=10):
    buffer = holding(count)
    buffer.restore(folder)
    return buffer


def test_a_save_writes_only_the_new_rows_and_each_checkpoint_is_whole_by_itself(tmp_path):
    buffer, saved = holding(10), []
    for step in range(1, 6):
        buffer.append(rows(4 * step - 4, 4 * step))
        buffer.commit()
        saved.append(save(buffer, tmp_path / f"step_{step}"))
    assert len(saved[4]) == 3 and len(saved[4].items() - saved[3].items()) == 1
    copy = (tmp_path / "step_5").rename(tmp_path / "copy")
    for old in tmp_path.glob("step_*/replay/*"):
        old.unlink()
    assert contents(restored(copy)) == contents(buffer) == list(range(10, 20))
    assert contents(restored(copy, count=3)) == [17, 18, 19] and contents(restored(copy, count=99)) == contents(buffer)

    save(buffer, tmp_path / "step_6")  # There is nothing left to link to.
    assert contents(restored(tmp_path / "step_6")) == list(range(10, 20))


@pytest.mark.parametrize("capacity", [40, 10**5])
def test_memory_and_files_follow_what_is_held_and_not_the_limit_or_the_saves(capacity, tmp_path):
    buffer = holding(capacity)
    for step in range(1, 71):
        buffer.append(rows(step - 1, step))
        buffer.commit()
        assert len(save(buffer, tmp_path / f"step_{step}")) <= 15
    assert contents(restored(tmp_path / "step_70", capacity)) == list(range(70))[-capacity:]
    assert len(buffer._columns["number"]) <= min(capacity, 140)


def test_the_rows_of_a_step_that_did_not_finish_are_not_saved(tmp_path):
    buffer = holding(10)
    for start in (0, 4):
        buffer.append(rows(start, start + 4))
    buffer.commit()
    buffer.append(rows(8, 12))
    save(buffer, tmp_path / "step_2")
    assert contents(restored(tmp_path / "step_2")) == list(range(2, 8))


def test_a_limit_that_is_too_small_or_too_large_is_refused():
    with pytest.raises(UserError, match=r"holds 10 decisions, and must hold two steps' of 6 each"):
        holding(10).append(rows(0, 6))
    with pytest.raises(UserError, match=r"replay.limit_gb=1e\+06 is more than"):
        ReplayBuffer(1e6)
