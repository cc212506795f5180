"""What every environment promises, on the real simulators."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytest

from driving import hosted, same
from triga_envs import End, gymnasium
from triga_envs.adapters import libero, maniskill, metaworld
from triga_envs.host.rules import Rules
from triga_envs.protocol import HELD_OUT

LIMIT = 6
"""Of training episodes. Evaluation keeps each task's own limit, within which `finish` ends it."""


@dataclass
class Case:
    make: Any
    finish: Any
    """From the first observation of task 0 with seed 0 to actions that terminate it."""
    other: int = 0
    """A task to run in between."""
    succeeds: bool = True


def close_the_drawer(obs):
    return [[0.7, 0.05, -0.15, 0, 0, 0, 1]] * 24 + [[0, -1, 0, 0, 0, 0, 1]] * 40


def head_for_the_goal(obs):
    return [[*(obs["state"][36:39] - obs["state"][:3] + [0, 0, 0.045]) * 2, 0]] * 96


CASES = {
    "maniskill": Case(
        partial(maniskill.make, "ReachNamedCube-v1", pixels=True), lambda obs: np.zeros((16, 4)), succeeds=False
    ),
    "libero": Case(
        partial(libero.make, "libero_90/0+libero_90/1", image_size=32, wrist_camera=False, settle_steps=2),
        close_the_drawer,
        other=1,
    ),
    "metaworld": Case(partial(metaworld.make, "reach+door-open"), head_for_the_goal, other=1),
    "metaworld pixels": Case(
        partial(metaworld.make, "drawer-close+soccer", pixels=True, image_size=32),
        lambda obs: [[0, 0, -1, 1]] * 16 + [[0, 1, -1, 1]] * 80,
        other=1,
    ),
    "gymnasium": Case(partial(gymnasium.make, "CartPole-v1"), lambda obs: np.ones((32, 1)), succeeds=False),
}


@pytest.fixture(scope="module", params=CASES)
def subject(request):
    with hosted(CASES[request.param].make, Rules(chunk=4, train_max_steps=LIMIT), slots=2) as driver:
        yield driver, CASES[request.param]


def actions(driver, count, seed=0):
    spec = driver.env.spec
    drawn = np.random.default_rng(seed).uniform(-1, 1, (count, *spec.action_shape))
    return (drawn > 0).astype("f") if any(spec.choices) else drawn.astype("f")


def rewards(replies):
    return [reward for reply in replies for reward in reply["rewards"]]


@pytest.mark.slow
def test_observations_are_as_the_spec_says(subject):
    driver, _ = subject
    obs = driver.reset({0: (0, 0)})[0]
    assert {key: np.shape(value) for key, value in obs.items()} == driver.env.spec.shapes
    assert obs["state"].dtype == np.float32
    if "image" in obs:
        assert obs["image"].dtype == np.uint8 and obs["image"].std() > 5 and len(obs["instruction"].split()) > 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, HELD_OUT + 3])
def test_a_seed_decides_the_start(subject, seed):
    driver, _ = subject
    first, other, again = (driver.reset({0: (0, chosen)}) for chosen in (seed, seed + 1, seed))
    assert same(first, again) and not same(first, other)


def test_a_group_shares_its_start_and_nothing_after(subject):
    driver, _ = subject
    starts = driver.reset({0: (0, HELD_OUT), 1: (0, HELD_OUT)})
    assert same(starts[0], starts[1])
    together = driver.step({0: actions(driver, 4, seed=0), 1: actions(driver, 4, seed=2)})
    assert not same(together[0]["obs"], together[1]["obs"])
    assert same(driver.play((0, HELD_OUT), actions(driver, 4, seed=2), 4)[1], [together[1]])


def test_a_chunk_equals_its_single_steps(subject):
    driver, _ = subject
    _, (chunk,) = driver.play((0, 1), actions(driver, 4), chunk=4)
    _, singles = driver.play((0, 1), actions(driver, 4), chunk=1)
    assert len(singles) == 4 and same(chunk, singles[-1] | {"rewards": rewards(singles)})
    assert not same(chunk["obs"], singles[-2]["obs"])


def test_a_truncation_inside_a_chunk_gives_the_final_observation(subject):
    driver, _ = subject
    _, chunks = driver.play((0, 1), actions(driver, 8), chunk=4)
    assert [(reply["end"], len(reply["rewards"])) for reply in chunks] == [(End.OPEN, 4), (End.TRUNCATED, 2)]
    _, unlimited = driver.play((0, 1), actions(driver, 8)[:LIMIT], chunk=LIMIT, evaluation=True)
    assert unlimited[0]["end"] == End.OPEN and same(chunks[-1]["obs"], unlimited[0]["obs"])


def test_nothing_runs_after_a_termination_inside_a_chunk(subject):
    driver, case = subject
    plan = np.array(case.finish(driver.reset({0: (0, 0)})[0]))
    _, (whole,) = driver.play((0, 0), plan, chunk=len(plan), evaluation=True)
    steps = len(whole["rewards"])
    assert (whole["end"], whole["obs"], whole["success"]) == (End.TERMINATED, None, case.succeeds)
    assert 1 < steps < len(plan)
    _, (before, last) = driver.play((0, 0), plan[:steps], chunk=steps - 1, evaluation=True)
    assert (before["end"], last["end"]) == (End.OPEN, End.TERMINATED) and rewards([before, last]) == whole["rewards"]


def test_nothing_is_carried_across_a_reset(subject):
    """The episodes in between close the gripper, make contacts, succeed, and change the task."""
    driver, case = subject
    expected = driver.play((0, 2), actions(driver, 6), chunk=6)
    driver.play((0, 0), np.array(case.finish(driver.reset({0: (0, 0)})[0])), chunk=96, evaluation=True)
    assert same(driver.play((0, 2), actions(driver, 6), chunk=6), expected)
    driver.play((case.other, 5), np.abs(actions(driver, 4, seed=1)), chunk=4, slot=1)
    assert same(driver.play((0, 2), actions(driver, 6), chunk=6, slot=1), expected)
