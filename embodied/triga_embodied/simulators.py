"""The settings of each simulator, and its evaluation protocols."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from omegaconf import MISSING

from triga import pretrained, recipes
from triga.config import Allotment, Config, EnvConfig, EvalProtocol
from triga.schema import Count, NonNegative, OptionalCount, Positive, one_of, within
from triga_envs import Simulator, UserError, behavior, demonstrations, gymnasium, libero, machine, maniskill, metaworld
from triga_envs.child import Launch
from triga_envs.demonstrations.recording import KEYS
from triga_envs.errors import suggest
from triga_envs.host import ProcessEnv
from triga_envs.rules import EARLY_ENDS, Rules

if TYPE_CHECKING:
    import numpy as np

    from triga_envs import Env

ImageSize = Annotated[int, within(8, 4096)]
SettleSteps = Annotated[int | None, within(0)]


@dataclass
class SimulatorConfig(EnvConfig):
    id: str = MISSING
    """The task, or several."""
    num_envs: OptionalCount = 8
    processes: OptionalCount = None
    """Simulator processes in each env worker. Unset, one for each of its cores."""
    python: str | None = None
    """The interpreter, or its venv, that runs the simulator. It needs Python 3.10 and NumPy, and no Triga."""
    device: Annotated[str, one_of("auto", "cpu", "gpu")] = "auto"
    """Where it renders, and ManiSkill simulates. `auto` takes the env worker's GPU if it has one."""
    timeout_s: Positive = 60.0
    """A simulator that spends this long on one reset, step or frame is restarted. It has ten times that to start."""
    pixels: bool = False
    """Observe cameras and the robot's own state, in place of the objects' state."""
    chunk: Count = 1
    """Actions a decision. The cameras render once a chunk."""
    max_steps: OptionalCount = None
    """Unset, the protocol's time limit, or else the task's own."""
    train_max_steps: OptionalCount = None
    """A time limit for training alone. Shorter episodes give more attempts for the same steps."""
    early_end: Annotated[str, one_of(*EARLY_ENDS)] = "terminate"
    """What a task's report of success or failure does. `truncate` ends the episode, and bootstraps past the end."""
    blank_images: bool = False
    """A control: the policy gets black frames."""

    megabytes: ClassVar[tuple[int, int]] = (100, 5)
    """Roughly what a process takes, and each slot."""

    @property
    def uses_gpu(self) -> bool:
        return self.device == "gpu" or (self.device == "auto" and self.pixels)

    def conflicts(self, config: Config) -> Iterator[str]:
        if self.blank_images and not self.pixels:
            yield "env.blank_images=true has no image to blank, because env.pixels=false."

    def paths(self) -> dict[str, str | None]:
        return {"env.plugin": getattr(self, "plugin", None)}

    def host_bytes(self, slots: int, cores: int) -> int:
        return (min(slots, self.processes or cores) * self.megabytes[0] + slots * self.megabytes[1]) * 2**20

    def departures(self, protocol: EvalProtocol) -> Iterator[str]:
        for key, value in {"max_steps": None, "blank_images": False, **protocol.env}.items():
            if (mine := getattr(self, key, None)) not in (None, value):
                yield f"env.{key}={mine}"

    def maker(self, protocol: Mapping[str, Any]) -> Callable[[], Simulator]:
        """What builds one simulator, in its own process."""
        raise NotImplementedError

    async def start(self, config: Config, allotment: Allotment) -> Env:
        processes = min(allotment.slots, self._processes(allotment))
        threads = allotment.cores // allotment.shards // processes
        launch = Launch(self.python, self._on_gpu(allotment), threads, self.timeout_s)
        make = self.maker(config.env_settings)
        return await ProcessEnv.start(make, self.rules(config), allotment.slots, processes, launch)

    def rules(self, config: Config) -> Rules:
        protocol = config.env_settings
        limit, ending = protocol.get("max_steps"), protocol.get("eval_early_end")
        return Rules(
            self.chunk, self.max_steps or limit, self.train_max_steps, self.early_end, ending, self.blank_images
        )

    def _processes(self, allotment: Allotment) -> int:
        return max(1, (self.processes or allotment.cores) // allotment.shards)

    def _on_gpu(self, allotment: Allotment) -> bool:
        present = allotment.gpu and self.device != "cpu" and machine.gpu_count() > 0
        if self.device == "gpu" and not present:
            raise UserError("env.device=gpu, but the env worker has no GPU. Set env.device=auto, or see `triga plan`.")
        return present

    def _shortened(self, decisions: int) -> dict[str, int]:
        """For `smoke_limits`."""
        keys = ["env.max_steps", *["env.train_max_steps"] * bool(self.train_max_steps)]
        return dict.fromkeys(keys, decisions * self.chunk)

    def _pick(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


@dataclass
class ManiSkillConfig(SimulatorConfig):
    name: str = "maniskill"
    plugin: str | None = None
    """A file or a module that registers the task."""
    camera: str | None = None
    """The sensor that gives `image`. Unset, the task's first."""
    partial_resets: bool = True
    """On the GPU. Turn it off for a task in which resetting some slots disturbs the others."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """For the task's constructor, such as `control_mode` and `reward_mode`."""

    megabytes: ClassVar[tuple[int, int]] = (600, 15)

    @property
    def uses_gpu(self) -> bool:
        return self.device != "cpu"

    def smoke_limits(self) -> dict[str, int]:
        return self._shortened(4) if self.max_steps else {}

    def maker(self, protocol: Mapping[str, Any]) -> Callable[[], Simulator]:
        return partial(maniskill.make, self.id, **self._pick("pixels", "camera", "plugin", "kwargs"))

    async def start(self, config: Config, allotment: Allotment) -> Env:
        if self.python or not self._on_gpu(allotment):
            return await super().start(config, allotment)
        options = self._pick("pixels", "camera", "plugin", "kwargs", "partial_resets")
        options["grouped"] = config.rollout.group_size > 1
        return await maniskill.start_batched(self.id, self.rules(config), allotment.slots, **options)


_SCRIPT = {"image_size": 256, "settle_steps": 10, "settle_gripper": -1, "script_seed": 0, "eval_early_end": "terminate"}
_RLINF = {"settle_steps": 15, "settle_gripper": 0, "max_steps": 512, "eval_early_end": "never"}


@dataclass
class LiberoConfig(SimulatorConfig):
    name: str = "libero"
    id: str = "libero_spatial"
    """Suites, or their tasks by number or name, joined with +: `libero_goal`, `spatial+10/3`, `libero_130`."""
    pixels: bool = True
    image_size: ImageSize = 256
    """A frame's side, in pixels."""
    wrist_camera: bool = True
    """Turn it off for a policy that does not look at it."""
    settle_steps: SettleSteps = None
    """Idle steps before an episode, while the objects fall into place. Unset, the protocol's."""
    reach_reward: NonNegative = 0.0
    """Paid for each metre that the gripper gains on the task's first object, beside the 1 for success."""

    megabytes: ClassVar[tuple[int, int]] = (1600, 30)
    protocols: ClassVar[tuple[EvalProtocol, ...]] = (
        EvalProtocol("openvla", env=_SCRIPT),
        EvalProtocol("openpi", env=_SCRIPT | {"script_seed": 7}),
        EvalProtocol("rlinf", temperature=1.6, env=_SCRIPT | _RLINF),
    )

    def conflicts(self, config: Config) -> Iterator[str]:
        if not self.pixels:
            yield "env=libero shows its objects only to cameras. Set env.pixels=true."

    def host_bytes(self, slots: int, cores: int) -> int:
        """A process shares a scene among its slots, but each may be on another."""
        one_scene = re.fullmatch(r"(libero.)?(spatial|goal)|[^+,]+/[^+,]+", self.id.lower())
        further = 0 if one_scene else slots - min(slots, self.processes or cores)
        return super().host_bytes(slots, cores) + further * 1200 * 2**20

    def smoke_limits(self) -> dict[str, int]:
        return self._shortened(2)

    def maker(self, protocol: Mapping[str, Any]) -> Callable[[], Simulator]:
        options = {name: protocol[name] for name in ("settle_steps", "settle_gripper", "script_seed")}
        return partial(libero.make, self.id, **options, **self._pick("image_size", "wrist_camera", "reach_reward"))


@dataclass
class MetaWorldConfig(SimulatorConfig):
    name: str = "metaworld"
    id: str = "reach-v3"
    """Tasks, `MT10` or `MT50`, joined with +."""
    early_end: Annotated[str, one_of(*EARLY_ENDS)] = "never"
    """As in MetaWorld, which pays for every step: an episode that ended at success would earn less."""
    sparse: bool = False
    """Pay 1 for a step of success, in place of MetaWorld's shaped reward."""
    one_hot: bool | None = None
    """End `state` with which of the 50 tasks this is. Unset, if there are several."""
    image_size: ImageSize = 128
    """A frame's side, in pixels."""
    camera: str = "corner4"
    """The one that gives `image`."""
    effects: bool = False
    """Shadows, reflections and multisampling, as MetaWorld renders. In software they cost ten times the rest."""
    settle_steps: SettleSteps = None
    """Idle steps before an episode. Unset, the protocol's."""

    megabytes: ClassVar[tuple[int, int]] = (400, 30)
    protocols: ClassVar[tuple[EvalProtocol, ...]] = (
        EvalProtocol("metaworld", env={"settle_steps": 0, "trials": 50, "eval_early_end": "never"}),
        EvalProtocol("rlinf", env={"settle_steps": 16, "trials": 10, "max_steps": 100, "eval_early_end": "never"}),
    )

    def smoke_limits(self) -> dict[str, int]:
        return self._shortened(8)

    def maker(self, protocol: Mapping[str, Any]) -> Callable[[], Simulator]:
        options = {name: protocol[name] for name in ("settle_steps", "trials")}
        options |= self._pick("pixels", "one_hot", "sparse", "image_size", "camera", "effects")
        return partial(metaworld.make, self.id, **options)


@dataclass
class BehaviorConfig(SimulatorConfig):
    name: str = "behavior"
    id: str = "turning_on_radio"
    num_envs: OptionalCount = 1
    """Each is a process with a scene of its own."""
    timeout_s: Positive = 300.0
    pixels: bool = True
    image_size: ImageSize = 224
    """A frame's side, in pixels."""
    instruction: str | None = None
    """Unset, the task's name."""

    megabytes: ClassVar[tuple[int, int]] = (0, 16_000)

    def conflicts(self, config: Config) -> Iterator[str]:
        if not self.pixels or self.device == "cpu":
            yield "env=behavior renders on a GPU. Set env.pixels=true and env.device=auto."
        if self.processes:
            yield "env=behavior has a process for each of env.num_envs. Set env.processes=null."

    def smoke_limits(self) -> dict[str, int]:
        return self._shortened(2)

    def maker(self, protocol: Mapping[str, Any]) -> Callable[[], Simulator]:
        return partial(behavior.make, self.id, **self._pick("image_size", "instruction"))

    def _processes(self, allotment: Allotment) -> int:
        return allotment.slots


@dataclass
class GymnasiumConfig(SimulatorConfig):
    name: str = "gymnasium"
    id: str = MISSING
    """A registered id; or `FILE.py:NAME` or `module:NAME`, where NAME makes an environment or a `Simulator`."""
    plugin: str | None = None
    """A file or a module that registers the id."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """For its constructor."""

    @property
    def uses_gpu(self) -> bool:
        return self.device == "gpu"

    def conflicts(self, config: Config) -> Iterator[str]:
        yield from super().conflicts(config)
        if self.early_end == "never":
            yield "env=gymnasium cannot step an episode that has terminated. Set env.early_end=terminate."

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {"env.id": self.id.rpartition(":")[0]}

    def maker(self, protocol: Mapping[str, Any]) -> Callable[[], Simulator]:
        longest = max(self.max_steps or 0, self.train_max_steps or 0)
        return partial(gymnasium.make, self.id, longest=longest, **self._pick("plugin", "kwargs", "pixels"))


@dataclass
class DemonstrationsConfig(SimulatorConfig):
    name: str = "demonstrations"
    id: str = MISSING
    """A LeRobot data set, as a folder or a hub name; or LIBERO's HDF5 demonstrations, as a file or a folder."""
    pixels: bool = True
    columns: dict[str, str] = field(default_factory=dict)
    """The data set's names for `image`, `wrist_image`, `right_wrist_image`, `state` and `action`, if unusual."""

    rewarded: ClassVar[bool] = False
    megabytes: ClassVar[tuple[int, int]] = (300, 1)

    @property
    def uses_gpu(self) -> bool:
        return False

    def conflicts(self, config: Config) -> Iterator[str]:
        if not Path(self.id).expanduser().is_file():
            yield from pretrained.path_faults("env.id", self.id)
        yield from (f"env.columns.{key} is not a key. {suggest(key, KEYS)}" for key in self.columns if key not in KEYS)
        if self.early_end != "terminate" or self.max_steps or self.train_max_steps:
            yield "env=demonstrations ends each episode after one chunk. Unset env.early_end and the time limits."

    def paths(self) -> dict[str, str | None]:
        return {"env.id": self.id}

    def maker(self, protocol: Mapping[str, Any]) -> Callable[[], Simulator]:
        return partial(demonstrations.make, self._place(), self.columns, self.chunk)

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """See `Recording.sample`."""
        return demonstrations.read(self._place(), tuple(self.columns.items())).sample(self.chunk)

    def _place(self) -> str:
        local = Path(self.id).expanduser()
        return str(local if local.exists() else pretrained.fetch("env.id", self.id, kind="dataset"))


for _choice in (ManiSkillConfig, LiberoConfig, MetaWorldConfig, BehaviorConfig, GymnasiumConfig, DemonstrationsConfig):
    recipes.register("env", _choice)
