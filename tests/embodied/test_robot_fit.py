"""A policy knows its units and its inputs, and an environment that disagrees is refused."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from common import contents, train
from driving import hosted
from rigs import RIGS, on_rig
from triga import UserError, cli
from triga.cli.evaluate import evaluate
from triga.config import recipes
from triga.device import Compute
from triga.workers import roles
from triga_embodied.vla.checkpoints import checkpoint, lerobot, statistics
from triga_envs import End, Spec, gymnasium
from triga_envs.actions import ActionRange, ActionScale
from triga_envs.host.rules import Rules
from vlas import LIBERO, build, copy, observations, tiny

RECIPE = "gymnasium_ppo_mlp"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message", "allowance"),
    [
        ("env.kwargs.keys=[speed,place]", "number 0 of the state was place in training, and is speed", "names"),
        ("env.kwargs.keys=[place,torque]", "number 1 of the state was speed in training, and is torque", "names"),
        ("env.kwargs.high=5.0", "from -1 to 1 in training, and would run from -1 to 5", "units"),
    ],
)
def test_other_inputs_or_units_are_refused_by_resume_eval_and_a_branch(change, message, allowance, tmp_path):
    run = tmp_path / "run"
    train(run, RECIPE, *on_rig())
    before = contents(run)
    for attempt in (
        partial(train, run, RECIPE, "run.steps=2", change),
        partial(evaluate, str(run), [change]),
        partial(train, tmp_path / "branch", RECIPE, *on_rig(), change, f"run.init_from={run}"),
    ):
        with pytest.raises(UserError, match=rf"{message}.*run\.allow=\[{allowance}\]"):
            attempt()
    assert contents(run) == before
    assert train(run, RECIPE, "run.steps=2", change, f"run.allow=[{allowance}]")[-1]["step"] == 2


def test_cameras_that_have_changed_places_are_refused(tmp_path):
    train(tmp_path, RECIPE, "policy=cnn", "policy.width=8", "env.pixels=true", *on_rig(cameras="[front,side]"))
    with pytest.raises(UserError, match="`image` was the camera front in training, and is side"):
        evaluate(str(tmp_path), ["env.kwargs.cameras=[side,front]"])


def commands(random_vlas, family, low, high, *settings):
    """What a Gymnasium task with these bounds would get from a tiny VLA, and the policy's own numbers."""
    config = recipes.load(f"libero_ppo_{family}", [*tiny(random_vlas, family), *settings])
    ranges = (ActionRange(low, high, "float32"),) * 7 if high else ()
    spec = Spec(["task"], range(1), range(1), 1, LIBERO, (7,), config.env.chunk, action_ranges=ranges)
    policy = roles.build_policy(config, spec, Compute(torch.device("cpu"), torch.float32))
    with torch.no_grad():
        chunks = policy.act(observations(["move"]), torch.zeros(1, dtype=torch.int64), 0.0).chunks.numpy()
    return ActionScale(ranges, ())(chunks) if ranges else chunks


@pytest.mark.parametrize(("family", "low", "high"), [("pi05", -30, 30), ("openvla_oft", -100, 512)])
def test_a_published_vlas_command_reaches_the_robot_as_it_is(family, low, high, random_vlas):
    unbounded = commands(random_vlas, family, None, None)
    assert np.abs(unbounded).max() > 0.05
    np.testing.assert_allclose(commands(random_vlas, family, low, high), unbounded, atol=1e-4)


@pytest.mark.parametrize("setting", ["policy.statistics=unit", "policy.action_units=environment"])
def test_actions_from_minus_one_to_one_are_still_scaled(setting, random_vlas):
    unbounded = commands(random_vlas, "pi05", None, None, setting)
    np.testing.assert_allclose(commands(random_vlas, "pi05", -3, 3, setting), 3 * unbounded.clip(-1, 1), atol=1e-4)


@pytest.mark.parametrize("noted", [5, 50])
def test_a_checkpoints_own_horizon_is_not_passed_over(noted, random_vlas, tmp_path):
    folder = copy(random_vlas, "pi05", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"action_horizon": noted}))
    with pytest.raises(UserError, match=f"a horizon of {noted}, and the recipe has policy.horizon=10"):
        build("libero_ppo_pi05", *tiny(random_vlas, "pi05", folder))
    assert build("libero_ppo_pi05", *tiny(random_vlas, "pi05", folder), "policy.horizon=8").horizon == 8


@pytest.mark.parametrize(("action", "state"), [("action", "observation.state"), ("actions", "state")])
def test_a_data_sets_own_statistics_file_is_read(action, state, tmp_path):
    figures = {action: {"mean": [40]}, state: {"mean": [1]}, "timestamp": {"mean": [5]}}
    (tmp_path / "stats.json").write_text(json.dumps(figures))
    assert statistics.in_file(tmp_path / "stats.json", None)[1] == {"action": {"mean": [40]}, "state": {"mean": [1]}}


@pytest.mark.parametrize(("steps", "noise"), [(400, 2e-4), (100_000, 1e-3), (400, 0)])
def test_a_nearly_still_joints_moves_stay_in_range(steps, noise):
    rows = np.random.default_rng(0).normal([0, 1.57], [1, noise], (steps, 2))
    rows[:3, 1] = 1.2
    fitted = {name: np.array(row) for name, row in statistics.measure(rows).items()}
    assert np.abs(2 * (rows - fitted["q01"]) / (fitted["q99"] - fitted["q01"]) - 1).max() < 2.5
    assert np.abs((rows - fitted["mean"]) / fitted["std"]).max() <= 10.001
    assert fitted["q99"][0] == np.quantile(rows[:, 0], 0.99)


@pytest.mark.parametrize("is_merged", [False, True])
def test_an_adapter_beside_the_weights_is_refused_unless_they_hold_it(is_merged, tmp_path):
    torch.manual_seed(0)
    weight, down, up = 0.02 * torch.randn(64, 64), 0.1 * torch.randn(4, 64), 0.01 * torch.randn(64, 4)
    (folder := tmp_path / "lora_adapter").mkdir()
    (folder / "adapter_config.json").write_text('{"lora_alpha": 4}')
    save_file({"layer.lora_A.weight": down, "layer.lora_B.weight": up}, folder / "adapter_model.safetensors")
    save_file({"layer.weight": weight + is_merged * up @ down}, tmp_path / "model.safetensors")
    assert checkpoint.Checkpoint(str(tmp_path)).has_unmerged_adapter() != is_merged


@pytest.mark.parametrize("setting", ["policy.rotate=true", "policy.gripper=libero", None])
def test_lerobot_cannot_load_an_export_that_it_would_run_otherwise(setting, vla, tmp_path):
    train(tmp_path / "run", vla("smolvla"), *filter(None, [setting]))
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "out")]) == 0
    first = json.loads((tmp_path / "out/policy_preprocessor.json").read_text())["steps"][0]["registry_name"]
    assert (setting or "").lower() in first.lower() if setting else first == "rename_observations_processor"
    assert lerobot.LeRobotFiles.read(tmp_path / "out").preprocessor[0]["registry_name"].startswith("rename")


@pytest.mark.parametrize(
    "wrapper", ["NormalizeObservation", "NormalizeReward", "Centred", "Decaying", "Curriculum", "Smoothed"]
)
def test_a_wrapper_that_carries_state_between_episodes_is_refused(wrapper):
    with pytest.raises(UserError, match=f"through the wrapper {wrapper}"):
        gymnasium.make(f"{RIGS}:wrapped", kwargs={"wrapper": wrapper})
    assert gymnasium.make(f"{RIGS}:wrapped", kwargs={"wrapper": wrapper}, allow=["stateful_wrappers"])


@pytest.mark.parametrize("wrapper", ["RecordEpisodeStatistics", "ClipAction", "frozen", "stacked", "noisy"])
def test_a_wrapper_that_does_not_is_taken(wrapper):
    assert gymnasium.make(f"{RIGS}:wrapped", kwargs={"wrapper": wrapper}).action_shape == (1,)


def test_a_wrapper_can_forbid_replays_on_a_simulator():
    assert gymnasium.make(f"{RIGS}:wrapped", kwargs={"wrapper": "ClipAction"}).replay_safe
    assert not gymnasium.make(f"{RIGS}:wrapped", kwargs={"wrapper": "Mirrored"}).replay_safe


@pytest.mark.parametrize(("flag", "counts"), [("succeed", True), ("task_success", True), ("collided", False)])
def test_success_is_read_under_its_other_names(flag, counts):
    simulator = gymnasium.make(f"{RIGS}:Rig", kwargs={"flag": flag})
    simulator.reset(0, 0)
    assert simulator.step(np.zeros(2)).success == counts


@pytest.mark.parametrize("fixed", [False, True])
def test_an_evaluation_from_trainings_own_starts_is_not_called_held_out(fixed, tmp_path, capsys):
    train(tmp_path, RECIPE, *on_rig(fixed=fixed))
    assert ("Held-out" in capsys.readouterr().err) != fixed
    assert ("Held-out" in (tmp_path / "report.html").read_text()) != fixed
    assert json.loads((tmp_path / "eval/step_1.json").read_text())["protocol"]["held_out"] != fixed


@pytest.mark.parametrize(("replay_safe", "commands_run"), [("false", 2), ("true", 3)])
def test_a_resume_runs_actions_again_only_on_an_environment_that_allows_it(replay_safe, commands_run, tmp_path):
    arm = on_rig("Arm", log=tmp_path / "log", fuse=tmp_path / "fuse", replay_safe=replay_safe)
    train(tmp_path / "run", RECIPE, *arm, "env.num_envs=1", "rollout.horizon=1", "run.eval_every=0")
    train(tmp_path / "run", RECIPE, "run.steps=2")
    assert len((tmp_path / "log").read_text().split()) == commands_run


@pytest.mark.parametrize(("replay_safe", "commands_run", "end"), [(None, 1, End.LOST), (True, 3, End.TERMINATED)])
def test_actions_are_run_again_only_on_an_environment_that_allows_it(replay_safe, commands_run, end, tmp_path):
    (tmp_path / "fuse").touch()
    kwargs = {"log": tmp_path / "log", "fuse": tmp_path / "fuse", "replay_safe": replay_safe}
    with hosted(partial(gymnasium.make, f"{RIGS}:Arm", kwargs=kwargs), Rules(1)) as driver:
        driver.reset({0: (0, 1)})
        slot, chunk = np.array([0]), np.full((1, 1, 2), 0.5, np.float32)
        steps = [driver.run(driver.env.step(slot, chunk)) for _ in range(2)]
    assert steps[1].end.tolist() == [end]
    assert len((tmp_path / "log").read_text().split()) == commands_run
