"""Any Gymnasium environment, by its id or from a user's factory."""

import copy
import importlib.util
import logging
import math
import random
import re
import reprlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from triga_envs import plugins
from triga_envs.actions import ActionRange, ActionScale, numbered
from triga_envs.adapters import cameras, wrappers
from triga_envs.errors import UserError, not_installed, refuse_unless_allowed, suggest
from triga_envs.protocol import HELD_OUT, End
from triga_envs.simulator import Outcome, Simulator, versions

log = logging.getLogger("triga.envs")

_SUCCESS_KEY = re.compile(r"((is|has|task|episode)_?)?(succe(ss|ssful|ed|eded)|solved)", re.IGNORECASE)
_SIMULATORS = ("gymnasium.envs.", "gymnasium_robotics.")
"""The packages whose environments are known to move nothing real."""


def make(
    name: str,
    *,
    plugin: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    pixels: bool = False,
    longest: int | None = None,
    camera: str | None = None,
    cameras_by_name: bool = True,
    allow: Sequence[str] = (),
) -> Simulator:
    """Build a simulator from a Gymnasium environment.

    `name` is an id, or `FILE.py:NAME` or `module:NAME`, where NAME makes an environment or a `Simulator`.

    `longest` lifts the time limit that an id is registered with. `allow` is `run.allow`.
    """
    source, _, target = name.rpartition(":")
    if plugin:
        plugins.load("env.plugin", plugin)
    if name.endswith(".py"):
        raise UserError(f"env.id={name} names a file. Add what in it makes the environment: {name}:NAME.")
    module = plugins.load("env.id", source) if source else None
    if module and target.isidentifier() and not (_has_gymnasium() and target in _registry()):
        if not callable(factory := getattr(module, target, None)):
            known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            raise UserError(f"env.id: {source} has no function or class {target}. {suggest(target, known)}".strip())
        made = _build(name, factory, kwargs or {})
    else:
        made = _registered(target, dict(kwargs or {}), longest)
    if isinstance(made, Simulator):
        return made
    if not all(hasattr(made, member) for member in ("reset", "step", "observation_space", "action_space")):
        raise UserError(f"env.id: {name} gave a {type(made).__name__}, which is not a Gymnasium environment.")
    if hasattr(made, "single_action_space"):
        raise UserError(f"env.id: {name} gave a vector environment. Give one, and Triga runs env.num_envs of them.")
    simulator = Gymnasium(made, target, pixels, camera, cameras_by_name)
    if "stateful_wrappers" not in allow and (wrapper := wrappers.stateful(made, may_step=simulator.replay_safe)):
        reason = (
            f"env.id: through the wrapper {wrapper}, an episode of {name} depends on those before it. Each slot would "
            "keep its own state, no checkpoint would have it, and no score would repeat. Leave the wrapper out: "
            "Triga's own policies normalise their observations, and save the statistics."
        )
        refuse_unless_allowed("stateful_wrappers", allow, reason)
    return simulator


def _reported_success(info: Mapping[Any, Any]) -> Any:
    if (usual := info.get("success", info.get("is_success"))) is not None:
        return usual
    return next((value for key, value in info.items() if _SUCCESS_KEY.fullmatch(str(key))), None)


def _has_gymnasium() -> bool:
    return importlib.util.find_spec("gymnasium") is not None


def _registry() -> Mapping[str, Any]:
    import gymnasium

    return gymnasium.registry


def _registered(name: str, kwargs: dict[str, Any], longest: int | None) -> Any:
    if not _has_gymnasium():
        raise not_installed("Gymnasium", "gymnasium")
    import gymnasium
    from gymnasium.envs.registration import load_env_creator

    if name not in gymnasium.registry:
        raise UserError(f"env.id: Gymnasium has no environment {name}. {suggest(name, gymnasium.registry)}")
    spec = gymnasium.registry[name]
    try:
        if "mujoco" in str(spec.entry_point) and importlib.util.find_spec("mujoco"):
            import triga_envs.render.opengl  # noqa: F401  (so that importing MuJoCo needs no graphics library)
        creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        defaults: dict[str, Any] = {"id": name}
        if "rgb_array" in getattr(creator, "metadata", {}).get("render_modes", ()):
            defaults["render_mode"] = "rgb_array"
        if longest and longest > (spec.max_episode_steps or longest):
            defaults["max_episode_steps"] = longest
        return _build(name, lambda **given: gymnasium.make(**defaults | given), kwargs)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UserError(f"{name} needs a package that {sys.executable} lacks: {error}") from None


def _build(name: str, factory: Any, kwargs: Mapping[str, Any]) -> Any:
    try:
        return factory(**kwargs)
    except TypeError as error:
        if not any(text in str(error) for text in ("unexpected keyword argument", "required positional argument")):
            raise
        raise UserError(f"{name} cannot be made with env.kwargs={dict(kwargs)}: {error}") from None


def _bound(value: float) -> float | None:
    return None if math.isinf(value) else float(value)


class Gymnasium(Simulator):
    """The simulator that wraps any Gymnasium environment.

    It observes each uint8 picture as an image, text as the `instruction`, and all else, flattened, as `state`.

    An action has a dimension for each number or choice in the action space. Between finite bounds it runs from -1 to 1.
    """

    def __init__(
        self, env: Any, name: str, pixels: bool, camera: str | None = None, cameras_by_name: bool = True
    ) -> None:
        from gymnasium import spaces

        self._spaces: Any = spaces
        self._env, self._pixels, self.tasks = env, pixels, [name]
        dimensions = self._dimensions(env.action_space)
        self.choices = tuple(choices for choices, _ in dimensions)
        self.action_ranges = tuple(action_range for _, action_range in dimensions)
        self.action_shape = (len(self.choices),)
        self._scale = ActionScale(self.action_ranges, self.choices)
        self._cameras = self._find_cameras(camera, cameras_by_name)
        observed = (leaf for leaf in self._leaf_spaces(env.observation_space) if leaf[0] not in self._cameras)
        self.state_names = [
            name
            for key, space in observed
            if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
            for name in numbered(key or "state", spaces.flatdim(space))
        ]
        self.action_names = [
            name
            for key, space in self._leaf_spaces(env.action_space)
            for name in numbered(key or "action", math.prod(space.shape))
        ]
        self._threshold = getattr(getattr(env, "spec", None), "reward_threshold", None)
        step_seconds = getattr(getattr(env, "unwrapped", env), "dt", None)
        known_rate = 1 / step_seconds if isinstance(step_seconds, float) and step_seconds > 0 else None
        self.steps_a_second = known_rate or getattr(env, "metadata", {}).get("render_fps") or 20
        named = {role: key for key, role in self._cameras.items() if key}
        self.about = versions("gymnasium") | ({"cameras": named} if len(named) > 1 else {})
        is_known_simulator = type(getattr(env, "unwrapped", env)).__module__.startswith(_SIMULATORS)
        declared = wrappers.declared(env, "replay_safe")
        self.replay_safe = is_known_simulator if declared is None else declared
        if pixels:  # Gymnasium aims MuJoCo's camera at its first frame, which must be the same one in every slot
            self.reset(0, 0)
            self.observe()

    def time_limit(self, task: int) -> int | None:
        return getattr(getattr(self._env, "spec", None), "max_episode_steps", None)

    def holds_out_starts(self) -> bool:
        """An environment that starts alike whatever the seed has nothing to hold out."""
        from gymnasium.utils.env_checker import data_equivalence

        self.reset(0, 0)
        first = copy.deepcopy(self._obs)
        for seed in range(HELD_OUT, HELD_OUT + 3):
            self.reset(0, seed)
            if not data_equivalence(first, self._obs):
                return True
        return False

    def reset(self, task: int, seed: int) -> None:
        random.seed(seed)  # for an environment that draws its start from the global generators
        np.random.seed(seed)
        try:
            result = self._env.reset(seed=seed)
        except TypeError as error:
            if "unexpected keyword argument 'seed'" not in str(error):
                raise
            raise UserError(f"{self.tasks[0]}: reset must take `seed` and `options`, as in Gymnasium.") from None
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UserError(f"{self.tasks[0]}: reset must return (observation, info), as in Gymnasium.")
        self._obs, self._return = result[0], 0.0

    def step(self, action: np.ndarray) -> Outcome:
        result = self._env.step(self._action(self._env.action_space, iter(self._scale(action))))
        if len(result) != 5:
            raise UserError(f"{self.tasks[0]}: step must return (observation, reward, terminated, truncated, info).")
        self._obs, reward, terminated, truncated, info = result
        if isinstance(reward, np.ndarray | list | tuple | None):
            if reward is None or np.size(reward) != 1:
                raise UserError(f"{self.tasks[0]}: step gave the reward {reprlib.repr(reward)}, and not one number.")
            reward = np.asarray(reward).item()
        self._return += float(reward)
        self.step_info = info
        end = End.TERMINATED if terminated else End.TRUNCATED if truncated else End.OPEN
        success = _reported_success(info)
        if success is None and end != End.OPEN:
            if self._threshold is None:
                log.warning(f'{self.tasks[0]} ended with no info["success"], which counts as none. Judge it by return.')
            success = self._threshold is not None and self._return >= self._threshold
        return Outcome(float(reward), end, bool(success))

    def observe(self) -> dict[str, Any]:
        obs: dict[str, Any] = {}
        texts, numbers = [], []
        for key, space, value in self._leaves(self._env.observation_space, self._obs):
            if isinstance(value, str):
                texts.append(value)
            elif key in self._cameras:
                picture = value if cameras.is_channels_last(space) else np.moveaxis(np.asarray(value), 0, 2)
                obs[self._cameras[key]] = np.array(picture, dtype=np.uint8, order="C")
            elif space.is_np_flattenable:
                numbers.append(self._spaces.flatten(space, value))
            else:
                raise UserError(f"{self.tasks[0]} observes a {type(space).__name__}, which has no fixed size.")
        if self._pixels and not self._cameras:
            obs["image"] = self.render()
        if numbers:
            obs["state"] = np.concatenate(numbers, dtype=np.float32)
        if texts:
            obs["instruction"] = " ".join(texts)
        return obs

    @property
    def instruction(self) -> str:  # type: ignore[override]
        values = (value for _, _, value in self._leaves(self._env.observation_space, self._obs))
        return " ".join(value for value in values if isinstance(value, str))

    def render(self) -> Any:
        from gymnasium.error import DependencyNotInstalled

        if getattr(self._env, "render_mode", None) != "rgb_array":
            raise UserError(f"{self.tasks[0]} does not render: its render_mode is not rgb_array.")
        mujoco: Any = getattr(getattr(self._env, "unwrapped", None), "mujoco_renderer", None)
        if getattr(mujoco, "viewer", None):  # it would draw in the context of whichever slot opened one last
            mujoco.viewer.make_context_current()
        elif mujoco:
            from triga_envs.render import opengl

            opengl.select()
        try:
            return self._env.render()
        except DependencyNotInstalled as error:
            raise UserError(f"{self.tasks[0]} cannot render: {error}") from None

    def close(self) -> None:
        with suppress(AttributeError):
            self._env.close()

    def _find_cameras(self, main: str | None, by_name: bool) -> dict[str, str]:
        """Return the name under which each picture is observed, by its key. Warn of any that is taken as numbers."""
        keys = []
        for key, space in self._leaf_spaces(self._env.observation_space):
            if cameras.is_channels_last(space) or (by_name and self._pixels and cameras.is_channels_first(space)):
                keys.append(key)
            elif cameras.looks_like_picture(space):
                settings = "env.pixels=true" if by_name else "env.pixels=true and env.cameras=by_name"
                fix = f"set {settings}" if cameras.is_channels_first(space) else "give [height, width, 3] uint8"
                log.warning(
                    f"{self.tasks[0]} observes {f'as {key} ' if key else ''}a {list(space.shape)} {space.dtype}, which "
                    f"looks like a picture but is flattened into `state`. To have it read as an image, {fix}."
                )
        names = cameras.by_name(keys, main) if by_name else cameras.in_order(keys)
        if len(names) > 1 and main is None and any(key != name for key, name in names.items()):
            pairs = ", ".join(f"{key} as `{name}`" for key, name in names.items())
            log.warning(
                f"{self.tasks[0]}'s cameras are observed thus: {pairs}. env.camera chooses the one for `image`."
            )
        return names

    def _parts(self, space: Any) -> list[Any] | None:
        """Return the keys of a Dict or the indices of a Tuple, and None for any other space."""
        if isinstance(space, self._spaces.Dict):
            return list(space)
        return list(range(len(space))) if isinstance(space, self._spaces.Tuple) else None

    def _leaf_spaces(self, space: Any, path: str = "") -> Iterator[tuple[str, Any]]:
        if (parts := self._parts(space)) is None:
            yield path, space
        for part in parts or ():
            yield from self._leaf_spaces(space[part], f"{path}.{part}".lstrip("."))

    def _leaves(self, space: Any, value: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
        """Yield the dotted key, the space and the value of each array or text in an observation."""
        if (parts := self._parts(space)) is None:
            if space.shape is not None and np.shape(value) != space.shape:
                shape = np.shape(value)
                raise UserError(f"{self.tasks[0]} observed the shape {shape}, but its space there is {space}.")
            yield path, space, value
        for part in parts or ():
            try:
                inner = value[part]
            except (KeyError, IndexError, TypeError):
                raise UserError(f"{self.tasks[0]}: an observation lacks the {part!r} of its space.") from None
            yield from self._leaves(space[part], inner, f"{path}.{part}".lstrip("."))

    def _dimensions(self, action_space: Any) -> list[tuple[int, ActionRange]]:
        """Return each dimension's number of choices, which is 0 for a real number, and its range."""
        spaces, dimensions = self._spaces, []
        for _, space in self._leaf_spaces(action_space):
            if isinstance(space, spaces.Box):
                for low, high in zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True):
                    dimensions.append((0, ActionRange(_bound(low), _bound(high), space.dtype.name)))
                continue
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            elif isinstance(space, spaces.MultiBinary):
                counts = np.full(math.prod(space.shape), 2)
            else:
                kind = type(space).__name__
                raise UserError(f"{self.tasks[0]} acts in a {kind}. Use Box, Discrete, or a Dict of those.")
            starts = np.broadcast_to(np.ravel(getattr(space, "start", 0)), counts.shape)
            for count, start in zip(counts.tolist(), starts.tolist(), strict=True):
                dimensions.append((count, ActionRange(start, start + count - 1, "int64")))
        return dimensions

    def _action(self, space: Any, commands: Iterator[float]) -> Any:
        """Lay out commands, which lie end to end, as the space has them."""
        if isinstance(space, self._spaces.Dict):
            return {key: self._action(part, commands) for key, part in space.items()}
        if isinstance(space, self._spaces.Tuple):
            return tuple(self._action(part, commands) for part in space)
        values = np.fromiter(commands, space.dtype, math.prod(space.shape)).reshape(space.shape)
        return int(values) if isinstance(space, self._spaces.Discrete) else values
