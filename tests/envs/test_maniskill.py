"""The real simulator, on the CPU and software Vulkan."""

import os

import numpy as np
import pytest
import torch

from common import ROOT, train, triga
from triga import UserError, builders, seeds
from triga.config import recipes
from triga.ragged import Ragged
from triga_embodied.config import MLPConfig, SmallVLAConfig
from triga_embodied.layers import Standardize
from triga_embodied.policies.mlp import MLP
from triga_embodied.policies.smallvla import SmallVLA
from triga_envs import End, Starts
from triga_envs.adapters import demonstrations, maniskill
from triga_envs.host.rules import Rules
from triga_envs.host.slots import Slots

SLOT = np.array([0])


@pytest.fixture(scope="module", autouse=True)
def renderer():
    """SAPIEN builds its lighting table again whenever its last scene has gone."""
    yield maniskill.make("ReachNamedCube-v1", pixels=True)


def stock(task, **options):
    maniskill.make(task)  # finds the Vulkan driver
    import gymnasium

    return gymnasium.make(task, sim_backend="cpu", render_backend="cpu", **options)


def shove(simulator, seed):
    """Drive the gripper into PushCube's cube, so that the episode is full of contacts."""
    simulator.reset(0, seed)
    rng, states = np.random.default_rng(seed), []
    for _ in range(30):
        state = simulator.observe()["state"]
        simulator.step(np.append(10 * (state[28:31] - state[18:21]), 0).astype("f") + rng.normal(0, 0.3, 4).astype("f"))
        states.append(state)
    return np.stack(states)


@pytest.mark.slow
def test_an_episode_does_not_depend_on_the_ones_before_it():
    first, second = (maniskill.make("PushCube-v1", kwargs={"control_mode": "pd_ee_delta_pos"}) for _ in "ab")
    forwards = [shove(first, seed) for seed in range(20)]
    backwards = [shove(second, seed) for seed in reversed(range(20))]
    assert np.abs(forwards[0][-1, 28:30] - forwards[0][0, 28:30]).max() > 0.01  # the cube did move
    np.testing.assert_array_equal(forwards, backwards[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["PushCube-v1", "PegInsertionSide-v1"])
def test_a_chunk_equals_stock_steps_and_renders_once(task, monkeypatch):
    """With the lit shader, so that a light lost between episodes would show. The second task rebuilds at each reset."""
    cameras = {"sensor_configs": {"shader_pack": "default", "width": 32, "height": 32}}
    theirs = stock(task, obs_mode="rgb", **cameras)
    simulator = maniskill.make(task, pixels=True, kwargs=cameras)
    ours, renders, capture = Slots({0: simulator}, Rules(4, max_steps=6)), [], simulator._env.capture_sensor_data
    monkeypatch.setattr(simulator._env, "capture_sensor_data", lambda: renders.append(1) or capture())
    chunks = np.random.default_rng(0).uniform(-1, 1, (2, 1, 4, 8)).astype("f")

    theirs.reset(seed=5)
    expected = [theirs.step(action) for action in chunks.reshape(8, 8)[:6]]
    ours.reset(SLOT, Starts(SLOT, SLOT + 5, {}))
    first, last = (ours.step(SLOT, chunk) for chunk in chunks)
    assert len(renders) == 3
    assert (first.end[0], last.end[0], last.executed[0]) == (End.OPEN, End.TRUNCATED, 2)
    assert [*first.rewards[0], *last.rewards[0, :2]] == [float(step[1]) for step in expected]
    for step, index in ((first, 3), (last, 5)):
        np.testing.assert_array_equal(step.obs["image"], expected[index][0]["sensor_data"]["base_camera"]["rgb"])
    assert first.obs["image"].std() > 10 and (first.obs["image"] != last.obs["image"]).any()


@pytest.mark.slow
@pytest.mark.parametrize("control", ["pd_joint_delta_pos", "pd_ee_delta_pose"])
def test_the_shortcuts_change_no_state_or_reward(control, monkeypatch):
    simulator = maniskill.make("PickCube-v1", kwargs={"control_mode": control})
    from triga_envs.adapters.maniskill import shortcuts

    def episode():
        simulator.reset(0, 3)
        actions = np.random.default_rng(0).uniform(-1, 1, (20, *simulator.action_shape))
        return [[simulator.step(action).reward, *simulator.observe()["state"]] for action in actions]

    assert shortcuts.Pose.create is shortcuts.create_pose
    short = episode()
    monkeypatch.setattr(shortcuts.Pose, "create", shortcuts.stock_pose)
    monkeypatch.setattr(shortcuts.Articulation, "set_joint_drive_targets", shortcuts.stock_targets)
    assert short == episode() and short[0] != short[-1]


def test_the_named_cube_decides_success_and_no_position_leaks():
    simulator = maniskill.make("ReachNamedCube-v1", pixels=True, kwargs={"expert_gain": 6, "expert_noise": 0})
    liar = maniskill.make("ReachNamedCube-v1", pixels=True, kwargs={"wrong_instruction": True})
    slots, named = Slots({0: simulator}, Rules(12)), set()
    assert slots.spec.shapes == {"image": (64, 64, 3), "state": (3,), "instruction": ()}
    for seed in range(8):
        slots.reset(SLOT, Starts(SLOT, SLOT + seed, {}))
        liar.reset(0, seed)
        honest, wrong = simulator.observe(), liar.observe()
        assert (honest["image"] == wrong["image"]).all() and honest["instruction"] != wrong["instruction"]
        _, step = slots.demonstrate(SLOT)
        assert (step.success[0], step.end[0], step.executed[0]) == (True, End.TERMINATED, 12)
        gripper = simulator.observe()["state"]
        nearest = min(simulator._env._cubes, key=lambda cube: np.linalg.norm(cube.pose.p[0].numpy() - gripper))
        assert nearest.name in honest["instruction"]
        named.add(nearest.name)
    assert len(named) == 3


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.6])
@pytest.mark.parametrize(("family", "config"), [(MLP, MLPConfig()), (SmallVLA, SmallVLAConfig())])
def test_robot_policies_score_what_they_sampled(family, config, temperature):
    slots = Slots({n: maniskill.make("ReachNamedCube-v1", pixels=True) for n in range(2)}, Rules(4))
    obs = slots.reset(np.arange(2), Starts(np.zeros(2, int), np.arange(2), {}))
    obs = {key: torch.tensor(obs[key]) for key in ("image", "state")} | {
        "instruction": Ragged.of(*map(torch.tensor, obs["instruction"]))
    }
    policy = family(config, slots.spec, critic=True)
    decisions = policy.act(obs, seeds.key(torch.arange(2)), temperature)
    means = policy.act(obs, seeds.key(torch.arange(2)), 0.0).chunks
    normal = torch.distributions.Normal(means, temperature * policy.log_std.exp())
    scores = policy.score(decisions.inputs, temperature, entropy=True)
    torch.testing.assert_close(decisions.tokens["logprob"], normal.log_prob(decisions.chunks).flatten())
    torch.testing.assert_close(scores["logprob"].values, decisions.tokens["logprob"])
    torch.testing.assert_close(scores["entropy"].values, normal.entropy().flatten())


def test_running_statistics_match_those_of_all_the_rows():
    rows, standardize = torch.randn(50, 3, generator=torch.Generator().manual_seed(0)) * 4 + 7, Standardize(3)
    for part in rows.split([1, 30, 19]):
        standardize.update(part)
    torch.testing.assert_close(standardize(rows), (rows - rows.mean(0)) / rows.std(0, correction=0))


@pytest.mark.slow
def test_the_small_vla_takes_grpo_steps_through_config_alone(tmp_path):
    lines = train(
        tmp_path, "maniskill_ppo_smallvla", "smoke=true", "algorithm=grpo", "rollout.group_size=2", "run.eval_every=0"
    )
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-5 for line in lines[1:]) and len(lines) == 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "source"), [("SceneManipulation-v1", "ReplicaCAD"), ("OpenCabinetDoor-v1", "partnet_mobility_cabinet")]
)
def test_assets_that_a_task_does_not_list_are_named_too(task, source, tmp_path):
    result = triga(
        "train",
        "maniskill_ppo_mlp",
        f"env.id={task}",
        "env.processes=1",
        cwd=tmp_path,
        env=os.environ | {"MS_ASSET_DIR": str(tmp_path)},
    )
    assert result.returncode == 2 and f"download_asset {source}`" in result.stderr, result.stderr


@pytest.mark.parametrize(("kwargs", "reward"), [({}, 1), ({"reward_mode": "none"}, 0)])
def test_a_task_with_no_reward_of_its_own_pays_for_success(kwargs, reward):
    simulator = maniskill.make("StackPyramid-v1", kwargs=kwargs)
    simulator.reset(0, 0)
    assert simulator.step(np.zeros(8)) == (0, End.OPEN, False)
    simulator._env.evaluate = lambda: {"success": torch.tensor([True])}
    assert simulator.step(np.zeros(8)) == (reward, End.TERMINATED, True)


def test_the_grasp_reward_pays_each_change_in_progress_and_starts_afresh(caplog):
    simulator = maniskill.make("StackPyramid-v1", reward="grasp")

    def paid(*flags):
        info = dict(zip(("is_src_obj_grasped", "consecutive_grasp", "success"), torch.tensor(flags)[:, None] > 0))  # noqa: B905
        simulator._env.evaluate = lambda: dict(info)
        return simulator.step(np.zeros(8)).reward

    simulator.reset(0, 0)
    story = [(0, 0, 0), (1, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1), (1, 1, 0), (0, 0, 1), (1, 1, 1)]
    assert [paid(*flags) for flags in story] == pytest.approx([0, 0.1, 0, 0.1, 1, -1, -0.2, 1.2])
    simulator.reset(0, 1)
    assert paid(1, 0, 0) == pytest.approx(0.1) and "no grasps" not in caplog.text
    simulator._env.evaluate = lambda: {"success": torch.tensor([True])}
    assert simulator.step(np.zeros(8)).reward == 1 and "reports no grasps" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
@pytest.mark.parametrize("policy", ["openvla", "openvla_oft"])
def test_the_vla_recipes_pay_for_grasps_and_render_as_their_checkpoints_were_trained(algorithm, policy):
    settings = ["env.id=PickCube-v1", "+env.kwargs.sensor_configs={width:32,height:32}"]
    config = recipes.load(f"maniskill_{algorithm}_{policy}", settings)
    ours = builders.env(config).factory()()
    ours.reset(0, 3)
    for shader in ("default", "minimal"):
        theirs = stock("PickCube-v1", obs_mode="rgb", sensor_configs={"shader_pack": shader, "width": 32, "height": 32})
        frame = theirs.reset(seed=3)[0]["sensor_data"]["base_camera"]["rgb"][0]
        assert np.array_equal(ours.observe()["image"], frame) == (shader == "default")
    assert ours._task._pays_for_grasps


def test_a_plugins_missing_argument_is_named(tmp_path):
    (tmp_path / "sets.py").write_text(
        "from mani_skill.envs.tasks import PushCubeEnv\n"
        "from mani_skill.utils.registration import register_env\n"
        "@register_env('Sets-v0', max_episode_steps=7)\n"
        "class Sets(PushCubeEnv):\n"
        "    def __init__(self, obj_set, **kwargs): super().__init__(**kwargs)\n"
    )
    with pytest.raises(UserError, match=r"Add env\.kwargs\.obj_set="):
        maniskill.make("Sets-v0", plugin=str(tmp_path / "sets.py"))


def test_several_robots_share_one_action():
    theirs, ours = stock("TwoRobotPickCube-v1", obs_mode="state"), maniskill.make("TwoRobotPickCube-v1")
    action = np.random.default_rng(0).uniform(-1, 1, ours.action_shape).astype("f")
    theirs.reset(seed=1), ours.reset(0, 1), ours.step(action)
    expected, *_ = theirs.step(dict(zip(theirs.action_space, action.reshape(2, -1), strict=True)))
    np.testing.assert_array_equal(ours.observe()["state"], expected[0])


def test_a_plugin_registers_a_task_and_a_wrist_camera_is_seen(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from mani_skill.envs.tasks import StackCubeEnv\n"
        "from mani_skill.utils.registration import register_env\n"
        "@register_env('Mine-v0', max_episode_steps=7)\n"
        "class Mine(StackCubeEnv):\n"
        "    def get_language_instruction(self): return ['stack them']\n"
    )
    spec = Slots({0: maniskill.make("Mine-v0", plugin=str(tmp_path / "mine.py"), pixels=True)}, Rules()).spec
    assert (list(spec.shapes), spec.horizons) == (["image", "wrist_image", "state", "instruction"], [7])


@pytest.mark.parametrize("mode", ["state", "state_dict", "rgb"])
def test_maniskills_own_demonstrations_give_what_its_simulator_does(mode, tmp_path):
    from mani_skill.utils.wrappers import RecordEpisode

    pixels, kwargs = mode == "rgb", {"robot_uids": "panda_wristcam", "sensor_configs": {"width": 32, "height": 32}}
    actions = np.random.default_rng(0).uniform(-1, 1, (3, 8)).astype(np.float32)
    for name, obs_mode in {"downloaded": "none", "replayed": mode}.items():
        env = RecordEpisode(
            stock("PushCube-v1", obs_mode=obs_mode, **kwargs), tmp_path, trajectory_name=name, save_video=False
        )
        env.reset(seed=4)
        for action in actions:
            env.step(action)
        env.close()
    with pytest.raises(UserError, match=r"replay_trajectory --traj-path \S+downloaded.h5 --obs-mode"):
        demonstrations.read(str(tmp_path / "downloaded.h5"), (), pixels)
    recording, ours = (
        demonstrations.read(str(tmp_path), (), pixels),
        maniskill.make("PushCube-v1", pixels=pixels, kwargs=kwargs),
    )
    ours.reset(0, 4)
    assert recording.task == "PushCube-v1" and np.array_equal(recording.numbers(0)[0], actions)
    assert recording.controller == ours.about["controller"] == "pd_joint_delta_pos"
    assert mode == "state" or tuple(recording.state_names) == ours.state_names
    for step, action in enumerate(actions):
        recorded = recording.look(0, step) | {"state": recording.numbers(0)[1][step]}
        assert recorded.keys() == ours.observe().keys() and len(recorded) == (3 if pixels else 1)
        assert all(np.abs(recorded[key] - seen.astype(float)).mean() < 1e-3 for key, seen in ours.observe().items())
        ours.step(action)


def test_several_tasks_are_each_as_they_are_alone_with_one_state():
    tasks = ["PushCube-v1", "PickCube-v1"]
    both, action = maniskill.make("+".join(tasks)), np.full(8, 0.3, np.float32)
    for number, alone in enumerate(map(maniskill.make, tasks)):
        both.reset(number, 3), alone.reset(0, 3)
        assert both.step(action) == alone.step(action) and both.step_info == alone.step_info
        own = alone.observe()["state"]
        assert np.array_equal(both.observe()["state"], [*own, *[0] * (42 - len(own)), number, 1 - number])
        assert len(alone.state_names) == len(own) and alone.action_names[-2:] == ("arm_6", "gripper")
    assert both.state_names[-1] == "task_is_PushCube-v1" and "is_grasped" in both.step_info
    assert maniskill.make("+".join(reversed(tasks))).state_names == both.state_names
    with pytest.raises(
        UserError, match=r"an action has 8 numbers for \w+ in PushCube-v1, and 16 numbers .* in TwoRobot"
    ):
        maniskill.make("PushCube-v1+TwoRobotPickCube-v1")


def test_any_cameras_can_be_listed_in_any_order():
    small = {"sensor_configs": {"width": 32, "height": 32}}
    usual = maniskill.make("TwoRobotPickCube-v1", pixels=True, kwargs=small)
    first, *wrists = usual._env.scene.sensors
    listed = maniskill.make("TwoRobotPickCube-v1", pixels=True, kwargs=small, cameras=[*wrists, first, first])
    usual.reset(0, 1), listed.reset(0, 1)
    two, four = usual.observe(), listed.observe()
    assert list(four) == ["image", "wrist_image", "right_wrist_image", "camera4_image", "state"]
    assert np.array_equal(four["camera4_image"], two["image"]) and np.array_equal(four["image"], two["wrist_image"])
    assert not np.array_equal(four["wrist_image"], four["image"])
    with pytest.raises(UserError, match=r"env.cameras: PushCube-v1 has no camera base. Choose from: base_camera"):
        maniskill.make("PushCube-v1", pixels=True, cameras=["base"])


def test_the_example_tasks_expert_succeeds():
    options = {"plugin": str(ROOT / "examples/embodied/own_task.py"), "kwargs": {"control_mode": "pd_ee_delta_pos"}}
    slots = Slots({0: maniskill.make("TouchCube-v1", **options)}, Rules(20))
    for seed in range(3):
        slots.reset(SLOT, Starts(SLOT, SLOT + seed, {}))
        step = slots.demonstrate(SLOT)[1]
        assert step.success.all() and 0.04 < step.measures["info/distance"][0] < 0.3


FALLING = """
import numpy as np, sapien
from mani_skill.envs.tasks.tabletop.push_cube import PushCubeEnv
from mani_skill.utils.registration import register_env
from mani_skill.utils.structs.types import SceneConfig, SimConfig

for name, gravity in (("Light-v1", -1.0), ("Heavy-v1", -20.0)):
    @register_env(name)
    class Falling(PushCubeEnv):
        _default_sim_config = SimConfig(scene_config=SceneConfig(gravity=np.array([0, 0, gravity])))

        def _initialize_episode(self, env_idx, options):
            super()._initialize_episode(env_idx, options)
            self.obj.set_pose(sapien.Pose([0.3, 0.3, 1.0]))

        def compute_normalized_dense_reward(self, obs, action, info):
            return self.obj.linear_velocity[:, 2]
"""


@pytest.mark.parametrize("names", ["Light-v1+Heavy-v1", "Heavy-v1+Light-v1"])
def test_joined_tasks_keep_their_own_gravity(names, tmp_path_factory):
    (plugin := tmp_path_factory.getbasetemp() / "falling.py").write_text(FALLING)
    simulator = maniskill.make(names, plugin=str(plugin))
    for task, name in enumerate(simulator.tasks):
        simulator.reset(task, 0)
        speed = simulator.step(np.zeros(8, "f")).reward
        assert speed == pytest.approx({"Light-v1": -1, "Heavy-v1": -20}[name] / 20, rel=0.01)


def test_a_task_is_evaluated_once_a_step(monkeypatch):
    simulator, calls = maniskill.make("ReachNamedCube-v1", pixels=True), []
    simulator.reset(0, 0)
    monkeypatch.setattr(simulator._env, "evaluate", lambda real=simulator._env.evaluate: calls.append(1) or real())
    for _ in range(3):
        simulator.step(np.zeros(simulator.action_shape, "f"))
        simulator.observe()
    assert len(calls) == 3
