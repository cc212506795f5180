"""Any Gymnasium environment, by its id or from a user's factory."""

import importlib.util
import logging
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from triga_envs import plugins
from triga_envs.errors import UserError, not_installed, suggest
from triga_envs.protocol import End
from triga_envs.simulator import Outcome, Simulator, versions

log = logging.getLogger("triga.envs")


def make(
    name: str,
    *,
    plugin: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    pixels: bool = False,
    longest: int | None = None,
) -> Simulator:
    """`name` is an id, or `FILE.py:NAME` or `module:NAME`, where NAME makes an environment or a `Simulator`.

    `longest` lifts the time limit that an id is registered with.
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
    return Gymnasium(made, target, pixels)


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
            import triga_envs.opengl  # noqa: F401  (so that importing MuJoCo needs no graphics library)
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


class Gymnasium(Simulator):
    """Observes each uint8 picture as an image, text as the `instruction`, and all else, flattened, as `state`.

    An action has a dimension for each number or choice in the action space. Between finite bounds it runs from -1 to 1.
    """

    def __init__(self, env: Any, name: str, pixels: bool) -> None:
        from gymnasium import spaces

        self._spaces: Any = spaces
        self._env, self._pixels, self.tasks = env, pixels, [name]
        self.choices = tuple(self._dimensions(env.action_space))
        self.action_shape = (len(self.choices),)
        self._threshold = getattr(getattr(env, "spec", None), "reward_threshold", None)
        self.steps_a_second = getattr(env, "metadata", {}).get("render_fps") or 20
        self.about = versions("gymnasium")
        if pixels:  # Gymnasium aims MuJoCo's camera at its first frame, which must be the same one in every slot
            self.reset(0, 0)
            self.observe()

    def time_limit(self, task: int) -> int | None:
        return getattr(getattr(self._env, "spec", None), "max_episode_steps", None)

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
        result = self._env.step(self._action(self._env.action_space, iter(action)))
        if len(result) != 5:
            raise UserError(f"{self.tasks[0]}: step must return (observation, reward, terminated, truncated, info).")
        self._obs, reward, terminated, truncated, info = result
        self._return += float(reward)
        end = End.TERMINATED if terminated else End.TRUNCATED if truncated else End.OPEN
        success = info.get("success", info.get("is_success"))
        if success is None and end != End.OPEN:
            if self._threshold is None:
                log.warning(f'{self.tasks[0]} ended with no info["success"], which counts as none. Judge it by return.')
            success = self._threshold is not None and self._return >= self._threshold
        return Outcome(float(reward), end, bool(success))

    def observe(self) -> dict[str, Any]:
        texts, images, numbers = [], [], []
        for space, value in self._leaves(self._env.observation_space, self._obs):
            if isinstance(value, str):
                texts.append(value)
            elif space.dtype == np.uint8 and len(space.shape or ()) == 3 and space.shape[2] == 3:
                images.append(np.array(value, dtype=np.uint8))
            elif space.is_np_flattenable:
                numbers.append(self._spaces.flatten(space, value))
            else:
                raise UserError(f"{self.tasks[0]} observes a {type(space).__name__}, which has no fixed size.")
        if self._pixels and not images:
            images.append(self.render())
        names = ["image", "wrist_image", *(f"camera{number}_image" for number in range(3, len(images) + 1))]
        obs: dict[str, Any] = dict(zip(names, images, strict=False))
        if numbers:
            obs["state"] = np.concatenate(numbers, dtype=np.float32)
        if texts:
            obs["instruction"] = " ".join(texts)
        return obs

    @property
    def instruction(self) -> str:  # type: ignore[override]
        values = (value for _, value in self._leaves(self._env.observation_space, self._obs))
        return " ".join(value for value in values if isinstance(value, str))

    def render(self) -> Any:
        from gymnasium.error import DependencyNotInstalled

        if getattr(self._env, "render_mode", None) != "rgb_array":
            raise UserError(f"{self.tasks[0]} does not render: its render_mode is not rgb_array.")
        mujoco: Any = getattr(getattr(self._env, "unwrapped", None), "mujoco_renderer", None)
        if getattr(mujoco, "viewer", None):  # it would draw in the context of whichever slot opened one last
            mujoco.viewer.make_context_current()
        elif mujoco:
            from triga_envs import opengl

            opengl.select()
        try:
            return self._env.render()
        except DependencyNotInstalled as error:
            raise UserError(f"{self.tasks[0]} cannot render: {error}") from None

    def close(self) -> None:
        with suppress(AttributeError):
            self._env.close()

    def _leaves(self, space: Any, value: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(space, self._spaces.Dict | self._spaces.Tuple):
            for key in space if isinstance(space, self._spaces.Dict) else range(len(space)):
                try:
                    part = value[key]
                except (KeyError, IndexError, TypeError):
                    raise UserError(f"{self.tasks[0]}: an observation lacks the {key!r} of its space.") from None
                yield from self._leaves(space[key], part)
        elif space.shape is not None and np.shape(value) != space.shape:
            raise UserError(f"{self.tasks[0]} observed the shape {np.shape(value)}, but its space there is {space}.")
        else:
            yield space, value

    def _dimensions(self, space: Any) -> list[int]:
        spaces = self._spaces
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.values() if isinstance(space, spaces.Dict) else space
            return [count for part in parts for count in self._dimensions(part)]
        if isinstance(space, spaces.Discrete):
            return [int(space.n)]
        if isinstance(space, spaces.MultiDiscrete):
            return space.nvec.ravel().tolist()
        if isinstance(space, spaces.Box | spaces.MultiBinary):
            return [0 if isinstance(space, spaces.Box) else 2] * int(np.prod(space.shape))
        raise UserError(f"{self.tasks[0]} acts in a {type(space).__name__}. Use Box, Discrete, or a Dict of those.")

    def _action(self, space: Any, numbers: Iterator[float]) -> Any:
        spaces = self._spaces
        if isinstance(space, spaces.Dict):
            return {key: self._action(part, numbers) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._action(part, numbers) for part in space)
        values = np.fromiter(numbers, np.float64, int(np.prod(space.shape))).reshape(space.shape)
        if not isinstance(space, spaces.Box):
            chosen = (values.round() + getattr(space, "start", 0)).astype(space.dtype)
            return int(chosen) if isinstance(space, spaces.Discrete) else chosen
        bounded = space.bounded_below & space.bounded_above & (np.maximum(-space.low.astype(float), space.high) < 1e30)
        low, high = np.where(bounded, space.low, -1.0).astype(float), np.where(bounded, space.high, 1.0)
        values = np.clip((high + low) / 2 + values * (high - low) / 2, space.low, space.high)
        return np.asarray(values if space.dtype.kind == "f" else values.round(), dtype=space.dtype)
