"""LIBERO's compiled step and its experts, against stock LIBERO and robosuite."""

import os

import numpy as np
import pytest

import stock
from driving import apart, same
from triga_envs.adapters import libero
from triga_envs.adapters.libero import tasks

SETTLING = np.tile([0, 0, 0, 0, 0, 0, -1], (10, 1))
WANDER = np.random.default_rng(0).uniform(-1, 1, (20, 7)).astype("f")


def position_errors(suite, numbers):
    """For each task, the most that any position differs from stock LIBERO's in the first 30 steps."""
    actions, errors = np.concatenate([SETTLING, WANDER]), {}
    for number in numbers:
        simulator = libero.make(f"{suite}/{number}", settle_steps=0)
        simulator.reset(0, 0)
        ours = np.array([(simulator.step(action), simulator.state.qpos)[1] for action in actions])
        ((theirs, _),) = stock.libero_states(suite, number, [actions])
        assert np.ptp(ours[:, :7], axis=0).max() > 0.1
        errors[number] = np.abs(ours - theirs[:, : ours.shape[1]]).max()
    return errors


@pytest.mark.slow
def test_the_first_steps_of_a_task_with_a_drawer_and_a_stove_are_stock_liberos():
    assert apart(position_errors, "libero_goal", [7])[7] < 1e-9


@pytest.mark.long
@pytest.mark.parametrize("suite", tasks.TIME_LIMITS)
def test_the_first_steps_of_every_task_are_stock_liberos(suite):
    errors = apart(position_errors, suite, range(len(tasks.select(suite))))
    print(f"{suite}: the largest error is {max(errors.values()):.1g}")
    assert not {number: error for number, error in errors.items() if error >= 1e-9}


def torques_at(rank):
    """Our torques and robosuite's, for an arm whose grip can move in `rank` of its six directions."""
    from triga_envs.adapters.libero import control, library

    utilities, rng = library.robosuite.utils.control_utils, np.random.default_rng(rank)
    jacobian, root = rng.normal(size=(6, 7)), rng.normal(size=(7, 7))
    jacobian[: 6 - rank] = 0
    mass, (qpos, qvel, rest), goal = root @ root.T + np.eye(7), rng.normal(size=(3, 7)), rng.normal(size=3)
    rotation, goal_rotation = (library.rotation_of(vector) for vector in rng.normal(size=(2, 3)))
    ours = control.torques(control.Arm(np.zeros(3), rotation, qpos, qvel, jacobian, mass), goal, goal_rotation, rest)

    error = np.concatenate([goal, utilities.orientation_error(goal_rotation, rotation)])
    wanted = 150 * error - 2 * 150**0.5 * jacobian @ qvel
    _, linear, angular, nullspace = utilities.opspace_matrices(mass, jacobian, jacobian[:3], jacobian[3:])
    at_grip = jacobian.T @ np.concatenate([linear @ wanted[:3], angular @ wanted[3:]])
    return ours, at_grip + utilities.nullspace_torques(mass, nullspace, rest, qpos, qvel)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [6, 5])
def test_the_controller_is_robosuites_also_at_a_singular_pose(rank):
    np.testing.assert_allclose(*apart(torques_at, rank), atol=1e-8)


def expert_episodes(selection, trials):
    """For each of the task's first trials, whether the expert succeeds within the time limit, and its actions."""
    simulator, episodes = libero.make(selection), []
    assert simulator.has_expert
    for trial in range(trials):
        simulator.reset(0, trial)
        actions, success = [], False
        while not success and len(actions) < simulator.time_limit(0):
            actions.append(simulator.expert(np.random.default_rng(0))[1])
            success = simulator.step(actions[-1]).success
        episodes.append((success, actions))
    return episodes


def expert_successes(suite, numbers, trials):
    return {number: sum(won for won, _ in expert_episodes(f"{suite}/{number}", trials)) for number in numbers}


@pytest.mark.long
def test_the_expert_solves_libero_object():
    solved = apart(expert_successes, "object", range(10), 50)
    print(f"The expert solves {sum(solved.values())} of 500 episodes: {solved}")
    assert sum(solved.values()) >= 475


@pytest.mark.long
def test_the_expert_solves_the_tasks_of_libero_spatial_that_it_offers():
    solved = apart(expert_successes, "spatial", [0, 1, 2, 3, 5, 6, 7, 8, 9], 10)
    print(f"Of 10 episodes each, the expert solves {solved}")
    assert min(solved.values()) >= 8


def offers_expert(selections):
    """For each selection, None if it has an expert, or else the number of the task that is blamed."""
    return [None if each.has_expert else each.task_without_expert for each in map(libero.make, selections)]


@pytest.mark.slow
def test_no_expert_is_offered_where_it_would_fail():
    selections = ["object", "spatial/3", "spatial", "object+goal/0", "10/0"]
    assert apart(offers_expert, selections) == [None, None, 4, 10, 0]


def outcomes_here_and_in_stock(suite, number, trials):
    """The expert's actions are replayed blind, so any difference in the physics adds up."""
    episodes = expert_episodes(f"{suite}/{number}", trials)
    replayed = stock.libero_states(suite, number, [[*SETTLING, *actions] for _, actions in episodes])
    return [(success, any(done)) for (success, _), (_, done) in zip(episodes, replayed, strict=True)]


@pytest.mark.long
def test_the_experts_episodes_end_alike_in_stock_libero():
    chosen = [("libero_object", number, 4) for number in range(10)] + [("libero_spatial", n, 5) for n in (2, 9)]
    outcomes = [pair for case in chosen for pair in apart(outcomes_here_and_in_stock, *case)]
    differing = sum(ours != theirs for ours, theirs in outcomes)
    print(f"{differing} of {len(outcomes)} episodes end differently.")
    assert len(outcomes) == 50 and differing <= 1 and sum(ours for ours, _ in outcomes) > 40


def stove_glow_by_slot():
    """Two slots share a scene. One's knob is turned, and then each takes a step."""
    turned, untouched = libero.make("goal/7", settle_steps=1), libero.make("goal/7", settle_steps=1)
    turned.reset(0, 0)
    untouched.reset(0, 0)
    model = turned.scene.model
    turned.state.qpos[model.joint("flat_stove_1_button").qposadr] = 1
    burner = model.site("flat_stove_1_burner").id
    seen = [(slot.step(SETTLING[0]).success, slot.state.layout[-1][burner, 3] > 0) for slot in (turned, untouched)]
    return seen, turned.scene is untouched.scene


@pytest.mark.slow
def test_a_stove_is_lit_only_in_the_episode_that_turned_its_knob():
    assert apart(stove_glow_by_slot) == ([(True, True), (False, False)], True)


def compiled_three_times(folder):
    """A model's vertices: at first, after its cached copy is damaged, and after its mesh's file has changed."""
    from triga_envs.adapters.libero import models

    mesh = folder / "mesh.obj"
    xml = f'<mujoco><asset><mesh file="{mesh}"/></asset></mujoco>'
    tetrahedron = "v 0 0 0\nv {0} 0 0\nv 0 {0} 0\nv 0 0 {0}\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
    mesh.write_text(tetrahedron.format(1))
    first = models.compiled(xml).mesh_vert.copy()
    (kept,) = folder.rglob("*.mjb")
    whole = kept.read_bytes()
    kept.write_bytes(whole[:100])
    mended = models.compiled(xml).mesh_vert.copy()
    assert kept.read_bytes() == whole
    mesh.write_text(tetrahedron.format(10))
    os.utime(mesh, (0, 0))  # MuJoCo has a cache of its own, which tells times apart only by the second.
    return first, mended, models.compiled(xml).mesh_vert.copy()


def test_the_cache_of_scenes_survives_damage_and_follows_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    first, mended, larger = apart(compiled_three_times, tmp_path)
    assert same(first, mended) and np.linalg.norm(larger) == pytest.approx(10 * np.linalg.norm(first))
