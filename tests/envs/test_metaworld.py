"""The real MetaWorld, against newly built stock environments."""

from functools import partial

import numpy as np
import psutil
import pytest
import torch

import stock
from collectors import collector
from driving import apart, hosted, same
from triga import UserError
from triga.rollout.live_episodes import Acting
from triga.rollout.schedule import evaluation_episodes
from triga_envs.adapters import metaworld
from triga_envs.adapters.metaworld.instructions import INSTRUCTIONS
from triga_envs.host.rules import Rules


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "each"), [("MT10", 2), pytest.param("MT50", 5, marks=pytest.mark.long)])
def test_the_scripted_experts_score_what_they_do_without_triga(tasks, each):
    with hosted(partial(metaworld.make, tasks), Rules(5), slots=2) as driver:
        spec = driver.env.spec
        episodes = evaluation_episodes(spec, each * len(spec.tasks))
        ended = driver.run(collector(driver.env, 2).run(episodes, Acting(None, train=False))).episodes
    starts = [(spec.tasks[task], seed) for task, seed in torch.stack([episodes["task"], episodes["seed"]], 1).tolist()]
    successes, lengths, returns = zip(*apart(stock.metaworld_experts, starts), strict=True)
    print(f"The experts solve {sum(successes)} of {len(successes)} episodes.")
    assert (ended.success.tolist(), ended.length.tolist()) == (list(successes), list(lengths))
    assert ended.total_reward.tolist() == pytest.approx(returns, rel=1e-5) and np.mean(successes) > 0.85
    assert spec.shapes == {"state": (39 + 50,)} and INSTRUCTIONS.keys() >= set(spec.tasks)


def test_frames_are_stock_metaworlds_turned_upright():
    with hosted(partial(metaworld.make, "soccer", pixels=True, image_size=96, effects=True), Rules()) as driver:
        obs = driver.reset({0: (0, 4)})[0]
    assert same(obs["image"], apart(stock.metaworld_frame, "soccer-v3", 4, 96)[::-1, ::-1])
    assert obs["state"].shape == (4,) and obs["instruction"] == INSTRUCTIONS["soccer-v3"]


def test_a_task_is_told_alike_in_any_selection():
    seen = []
    for selection, task, one_hot in (("reach+push", 0, None), ("push+reach", 1, None), ("reach", 0, True)):
        with hosted(partial(metaworld.make, selection, one_hot=one_hot), Rules()) as driver:
            seen.append(driver.reset({0: (task, 0)}))
    assert same(seen[0], seen[1]) and same(seen[0], seen[2]) and seen[0][0]["state"][39:].sum() == 1


def test_an_episode_can_outlast_metaworlds_own_limit():
    with hosted(partial(metaworld.make, "reach"), Rules(max_steps=510, early_end="never")) as driver:
        _, (reply,) = driver.play((0, 0), np.zeros((520, 4)), 520)
    assert len(reply["rewards"]) == 510


def test_the_sparse_reward_pays_only_for_success():
    with hosted(partial(metaworld.make, "reach", sparse=True), Rules(200)) as driver:
        driver.reset({0: (0, 0)})
        _, step = driver.run(driver.env.demonstrate(np.arange(1)))
    assert step.success[0] and step.rewards[0, : step.executed[0]].tolist() == [0] * (step.executed[0] - 1) + [1]


def expert_episodes(tasks, sparse):
    """For each task, every observation and success of one episode of the noisy expert."""
    simulator, episodes = metaworld.make(tasks, sparse=sparse, expert_noise=0.1), []
    for task in range(len(simulator.tasks)):
        simulator.reset(task, 3)
        rng, steps = np.random.default_rng(task), []
        while len(steps) < 200 and not (steps and steps[-1][0]):
            steps.append((simulator.step(simulator.expert(rng)[1]).success, simulator.observe()["state"]))
        episodes.append(steps)
    return episodes


@pytest.mark.slow
@pytest.mark.parametrize("tasks", ["push+stick-push", pytest.param("MT50", marks=pytest.mark.long)])
def test_leaving_out_the_shaped_reward_changes_no_state_and_no_success(tasks):
    shaped, sparse = (apart(expert_episodes, tasks, sparse) for sparse in (False, True))
    assert same(shaped, sparse) and np.mean([steps[-1][0] for steps in sparse]) > 0.8


def test_a_mistyped_task():
    with (
        pytest.raises(UserError, match="Did you mean door-open-v3"),
        hosted(partial(metaworld.make, "dor-open"), Rules()),
    ):
        pass


@pytest.mark.long
def test_every_task_renders_and_switching_leaks_no_memory():
    with hosted(partial(metaworld.make, "MT50", pixels=True, image_size=32), Rules()) as driver:
        process, resident, rounds = psutil.Process(driver.env.pids[0]), [], []
        for _ in range(4):
            rounds.append([driver.play((task, 1), np.ones((3, 4)), 3) for task in range(50)])
            resident.append(process.memory_info().rss >> 20)
    print(f"Resident memory after each round of the 50 tasks: {resident} MB")
    assert same(rounds[0], rounds[-1]) and len({first["instruction"] for first, _ in rounds[0]}) == 50
    assert max(resident) < 1.2 * resident[0]


def test_a_further_camera_gives_what_it_would_as_the_main_one():
    def first_observation(**cameras):
        with hosted(partial(metaworld.make, "soccer", pixels=True, image_size=32, **cameras), Rules()) as driver:
            return driver.reset({0: (0, 4)})[0]

    both, alone = first_observation(extra_cameras=["topview"]), first_observation(camera="topview")
    assert same(both["wrist_image"], alone["image"]) and not same(both["image"], alone["image"])


def test_a_noisy_expert_keeps_its_labels_clean():
    def first_labels_and_state(**options):
        with hosted(partial(metaworld.make, "drawer-open", **options), Rules(2)) as driver:
            driver.reset({0: (0, 0)})
            labels, step = driver.run(driver.env.demonstrate(np.arange(1)))
        return np.array(labels[0, 0]), np.array(step.obs["state"])

    (clean_label, clean_state), (label, state) = first_labels_and_state(), first_labels_and_state(expert_noise=0.4)
    assert same(label, clean_label) and not same(state, clean_state)
