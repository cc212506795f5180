"""Gymnasium's spaces, ids and factories, and the policies' discrete actions."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from common import ROOT, train
from driving import hosted, same
from echo import Echo
from triga import RunError, UserError, seeds
from triga.config import recipes
from triga_embodied.config import MLPConfig
from triga_embodied.policies.mlp import MLP
from triga_envs import End, Spec, Starts
from triga_envs.gymnasium import Gymnasium, make
from triga_envs.host.rules import Rules
from triga_envs.host.slots import Slots

OWN = f"{ROOT}/examples/own_env.py"
LEAVES = [
    spaces.Box(0, 255, (2, 2)),
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Box(0, np.inf, (2,), np.float64),
    spaces.Box(-3, 9, (2,), np.int8),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 5]], start=[[1, 0]]),
    spaces.MultiBinary(2),
]
SPACES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


@given(SPACES)
def test_a_policys_actions_lie_in_any_space_and_any_space_is_observed(space):
    simulator = Gymnasium(Echo(space), "echo", pixels=False)
    spec = Slots({0: simulator}, Rules()).spec
    assert spec.shapes == {"state": (spaces.flatdim(space),)}
    obs = {"state": torch.zeros(8, *spec.shapes["state"])}
    for chunk in MLP(MLPConfig(width=4), spec, critic=False).act(obs, seeds.key(torch.arange(8)), 3.0).chunks:
        simulator.step(chunk[0].detach().numpy())
        assert simulator.observe()["state"].shape == spec.shapes["state"]


def test_actions_span_a_boxs_bounds():
    simulator = Gymnasium(Echo(spaces.Box(10, 20, (4,))), "echo", pixels=False)
    simulator.reset(0, 0), simulator.step(np.array([-1, 0, 0.5, 7]))
    assert simulator.observe()["state"].tolist() == [10, 15, 17.5, 20]


def test_pictures_and_text_are_kept_apart_from_the_state():
    env = Echo(spaces.Discrete(2))
    picture = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    env.observation_space = spaces.Dict(a=picture, b=picture, mission=spaces.Text(9), turn=spaces.Discrete(4))
    shapes = Slots({0: Gymnasium(env, "echo", pixels=True)}, Rules()).spec.shapes
    assert shapes == {"image": (8, 8, 3), "wrist_image": (8, 8, 3), "state": (4,), "instruction": ()}


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.6])
def test_choices_are_drawn_and_scored_by_one_softmax(temperature):
    spec = Spec(["mixed"], range(1), range(1), 1, {"state": (1,)}, (3,), choices=(2, 0, 4), chunk=2)
    torch.manual_seed(0)
    policy, obs = MLP(MLPConfig(), spec, critic=True), {"state": torch.zeros(8000, 1)}
    torch.nn.init.normal_(policy.actor[-1].bias)
    decisions = policy.act(obs, seeds.key(torch.arange(8000)), temperature)
    scores = policy.score(decisions.inputs, temperature, entropy=True)
    logprobs, entropies = (scores[name].values.view_as(decisions.chunks) for name in ("logprob", "entropy"))
    torch.testing.assert_close(logprobs.flatten(), decisions.tokens["logprob"])
    for dimension, count in ((0, 2), (2, 4)):
        drawn = decisions.chunks[:, 1, dimension].long()
        shares = drawn.bincount() / len(drawn)
        assert len(shares) == count and (logprobs[:, 1, dimension].exp() - shares[drawn]).abs().max() < 0.02
        assert policy.act(obs, seeds.key(torch.arange(8000)), 0).chunks[0, 1, dimension] == shares.argmax()
    torch.testing.assert_close(entropies.mean(0), -logprobs.mean(0), atol=0.04, rtol=0)


def test_success_comes_from_the_registered_threshold_and_the_limit_can_be_lifted():
    simulator = make("gymnasium.envs:CartPole-v1", longest=600)
    simulator.reset(0, 0)
    outcomes = []
    while not outcomes or outcomes[-1].end == End.OPEN:
        outcomes.append(simulator.step(np.array([simulator.observe()["state"] @ [0.1, 0.5, 5, 1] > 0], dtype="f")))
    assert len(outcomes) == 600 and outcomes[-1] == (1, End.TRUNCATED, True)


@pytest.mark.parametrize(
    ("name", "options", "hint"),
    [
        ("CartPol-v1", {}, "Did you mean CartPole-v1"),
        ("CartPole-v1", {"kwargs": {"colour": 1}}, "colour"),
        (OWN, {}, "own_env.py:NAME"),
        (f"{OWN}:Raech", {}, "Did you mean Reach"),
        ("nowhere.py:Reach", {}, "no file nowhere.py"),
        ("no_such.module:Reach", {}, "neither a .py file nor a module"),
        ("collections:Counter", {}, "not a Gymnasium environment"),
        ("LunarLander-v3", {}, "needs a package"),
    ],
)
def test_mistakes(name, options, hint):
    with pytest.raises(UserError, match=hint):
        make(name, **options)


@pytest.mark.parametrize(
    ("fault", "hint"),
    [
        ({"reset": lambda self: (0, {})}, "must take `seed`"),
        ({"reset": lambda self, seed: np.zeros(2)}, "must return .observation, info"),
        ({"step": lambda self, action: (action, 0, False, {})}, "must return .observation, reward"),
        ({"step": lambda self, action: ({"x": np.zeros(3)}, 0, False, False, {})}, "observed the shape"),
        ({"step": lambda self, action: ({"y": np.zeros(2)}, 0, False, False, {})}, "lacks the 'x'"),
        ({"step": lambda self, action: (action, np.zeros(3), False, False, {})}, "and not one number"),
    ],
)
def test_mistakes_in_an_environment(fault, hint):
    with pytest.raises((UserError, RunError), match=hint):
        play(fault, 2001)


def play(methods, steps, record=()):
    env = type("Mine", (Echo,), methods)(spaces.Dict(x=spaces.Box(-1, 1, (2,))))
    slots, slot = Slots({0: Gymnasium(env, "mine", pixels=False)}, Rules()), np.zeros(1, dtype=int)
    slots.reset(slot, Starts(slot, slot + 5, dict(record)))
    slots.step(slot, np.zeros((1, steps, 2)))


def test_a_wrong_video_frame_and_an_endless_episode_are_warned_of(caplog):
    play({"render_mode": "rgb_array", "render": lambda self: np.zeros((3, 8, 8))}, 2000, record={0: "film"})
    frame, endless = caplog.messages
    assert "[height, width, 3] uint8" in frame and "Set env.max_steps" in endless


def test_a_runs_kwargs_can_be_dropped(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [gymnasium_ppo_mlp]\nenv: {kwargs: {a: 1, b: 2}}")
    for override, left in (
        ("env.kwargs={}", {}),
        ("~env.kwargs.a", {"b": 2}),
        ("env.kwargs.a=null", {"a": None, "b": 2}),
    ):
        assert recipes.load(str(tmp_path / "mine.yaml"), [override]).env.kwargs == left


def test_gymnasiums_own_mujoco_tasks_render_without_a_display():
    with hosted(partial(make, "Reacher-v5", pixels=True, kwargs={"width": 48, "height": 48}), Rules(), 2) as driver:
        seen = driver.reset({0: (0, 1), 1: (0, 1)})
    assert seen[0]["image"].std() > 5 and same(seen[0], seen[1])


def test_the_example_is_short_and_the_small_vla_trains_on_its_pixels(tmp_path):
    assert len((ROOT / "examples/own_env.py").read_text().splitlines()) < 50
    settings = ["policy=smallvla", f"env.id={OWN}:Reach", "env.pixels=true", "smoke=true", "run.eval_every=0"]
    assert all(line["grad_norm"] > 0 for line in train(tmp_path, "gymnasium_ppo_mlp", *settings))
