"""The real LIBERO, against the way its evaluation scripts run it."""

import io
import pickle
import re
from functools import partial

import numpy as np
import psutil
import pytest
from scipy.spatial.transform import Rotation

import stock
from driving import apart, hosted, same
from triga import UserError
from triga_envs import End
from triga_envs.adapters import libero
from triga_envs.adapters.libero import tasks
from triga_envs.host.rules import Rules
from triga_envs.protocol import HELD_OUT

ACTIONS = np.random.default_rng(0).uniform(-1, 1, (6, 7)).astype("f")


def alike(ours, theirs):
    """Rounding can move the edge of a shape across a pixel."""
    return (ours != theirs).any(2).mean() < 0.002


@pytest.mark.long
@pytest.mark.parametrize(
    ("suite", "number", "seed"),
    [
        ("libero_spatial", 4, 7),  # a drawer starts open, which makes each of a script's resets draw more
        ("libero_object", 3, 0),
        ("libero_goal", 7, 0),
        ("libero_10", 8, 0),  # a stove starts lit
        ("libero_90", 39, 7),
    ],
)
def test_episodes_are_the_scripts_to_rounding(suite, number, seed):
    """Two slots share a scene, and run the second trial and the first side by side."""
    instruction, trials = apart(stock.libero_episodes, suite, number, seed, [[0] * 6 + [-1]] * 2, 96, [ACTIONS] * 2)
    make = partial(libero.make, f"{suite}/{number}", image_size=96, settle_steps=2, script_seed=seed)
    with hosted(make, Rules(3), slots=2) as driver:
        seen = [driver.reset({0: (0, 1), 1: (0, 0)})]
        for chunk in ACTIONS.reshape(2, 3, 7):
            seen.append({slot: reply["obs"] for slot, reply in driver.step({0: chunk, 1: chunk}).items()})
    for slot, trial in ((0, 1), (1, 0)):
        for ours, theirs in zip((obs[slot] for obs in seen), trials[trial][::3], strict=True):
            assert alike(ours["image"], theirs["agentview_image"]) and ours["instruction"] == instruction
            assert alike(ours["wrist_image"], theirs["robot0_eye_in_hand_image"])
            position, turn, fingers = np.split(ours["state"], [3, 6])
            np.testing.assert_allclose(position, theirs["robot0_eef_pos"], atol=1e-7)
            np.testing.assert_allclose(fingers, theirs["robot0_gripper_qpos"], atol=1e-8)
            np.testing.assert_allclose(Rotation.from_rotvec(turn).as_quat(), theirs["robot0_eef_quat"], atol=1e-5)
    assert not alike(seen[0][0]["image"], seen[0][1]["image"])


@pytest.mark.parametrize(
    ("selection", "count"),
    [("libero_spatial", 10), ("90", 90), ("LIBERO-Long", 10), ("goal+object/3+goal/1", 11), ("libero_130", 130)],
)
def test_suites_and_mixtures(selection, count):
    chosen = tasks.select(selection)
    assert len(chosen) == count and all(task.initial_states().shape[0] == 50 for task in chosen)
    assert all(task.definition.is_file() and re.fullmatch("[a-z ]+", task.instruction) for task in chosen)


@pytest.mark.parametrize(
    ("selection", "hint"),
    [("libero_spacial", "Did you mean spatial"), ("goal/10", "0 to 9"), ("goal/turn_on_stove", "turn_on_the_stove")],
)
def test_a_mistyped_selection(selection, hint):
    with pytest.raises(UserError, match=hint):
        tasks.select(selection)


def test_missing_assets_are_named_and_initial_states_run_no_code(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "root", lambda: tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(UserError, match="link_assets --fetch libero"):
        tasks.require_assets()
    with pytest.raises(UserError, match="not an array"):
        tasks._ArrayReader(io.BytesIO(pickle.dumps(print))).load()


def test_mujoco_versions_that_change_libero_are_named():
    assert [
        len(tasks.benchmark_differences(version)) for version in ("2.3.7", "3.3.0", "3.3.3", "3.4.0", "3.10.1")
    ] == [
        0,
        0,
        1,
        2,
        2,
    ]


def starts_of(seeds, **options):
    simulator = libero.make("object/0", settle_steps=0, **options)
    starts = []
    for seed in seeds:
        simulator.reset(0, seed)
        starts.append(simulator.state.qpos)
    return np.array(starts)


@pytest.mark.slow
def test_training_starts_are_new_unless_the_benchmarks_are_asked_for():
    (task,) = tasks.select("object/0")
    seeds = [*range(50), *range(HELD_OUT, HELD_OUT + 20), HELD_OUT]
    drawn = apart(starts_of, seeds)
    benchmark = task.initial_states()[:, 1 : 1 + drawn.shape[1]]
    assert same(drawn[:50], benchmark) and same(drawn[-1], drawn[50])
    assert np.abs(drawn[50:, None] - benchmark).max(2).min() > 0.01 and len(np.unique(drawn[50:], axis=0)) == 20
    assert drawn[50:, :7].std(0) == pytest.approx(benchmark[:, :7].std(0), rel=0.6)

    reused = apart(partial(starts_of, starts="benchmark"), seeds[50:])
    assert np.abs(reused[:, None] - benchmark).max(2).min(1).max() == 0
    assert same(apart(partial(starts_of, starts="first"), seeds[48:52]), benchmark[[0] * 4])


@pytest.mark.slow
def test_coarse_detail_changes_the_frames_a_little_and_the_physics_not_at_all():
    seen = {}
    for detail in ("full", "coarse"):
        with hosted(partial(libero.make, "object/0", image_size=64, detail=detail), Rules(6)) as driver:
            _, (reply,) = driver.play((0, 0), ACTIONS, 6)
            seen[detail] = reply["obs"]
    assert same(seen["full"]["state"], seen["coarse"]["state"])
    assert 0 < np.abs(seen["full"]["image"].astype(int) - seen["coarse"]["image"]).mean() < 5


@pytest.mark.long
def test_a_process_with_every_scene_of_libero_object_stays_under_2_gb():
    with hosted(partial(libero.make, "object"), Rules(2), slots=10) as driver:
        seen = driver.reset({task: (task, 0) for task in range(10)})
        resident = psutil.Process(driver.env.pids[0]).memory_info().rss
    print(f"Resident memory: {resident / 1e9:.2f} GB")
    assert resident < 2e9 and len({obs["image"].tobytes() for obs in seen.values()}) == 10


@pytest.mark.long
def test_every_task_runs_and_switching_leaks_no_memory():
    make = partial(libero.make, "libero_130", image_size=32, wrist_camera=False, settle_steps=2, reach_reward=1)
    with hosted(make, Rules(2)) as driver:
        process, resident, frames = psutil.Process(driver.env.pids[0]), [], []
        for task in [*range(130), *range(40)]:
            first, (reply,) = driver.play((task, HELD_OUT + task), ACTIONS[:2], 2)
            assert reply["end"] == End.OPEN and all(reply["rewards"]) and first["image"].std() > 5
            resident.append(process.memory_info().rss >> 20)
            frames.append(first["image"])
    print(f"Resident memory after 40 tasks, after all, and after those 40 again: {resident[39::45]}, {resident[-1]} MB")
    assert same(frames[:40], frames[130:]), "a scene that was dropped and built again looks the same"
    assert driver.env.restarts == 0 and resident[-1] < resident[39] + 800
