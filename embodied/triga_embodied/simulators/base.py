"""The settings that all simulators share, and starting one in child processes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from omegaconf import MISSING

from triga.builders import EnvBuilder, EnvResources
from triga.config import Config, EnvConfig, EvalProtocol
from triga.config.base import Slots
from triga.config.schema import Count, OptionalCount, Positive, one_of, within
from triga_embodied.simulators.instructions import read_instructions
from triga_envs import Env, Simulator, Spec, UserError, machine
from triga_envs.host.child import ProcessOptions
from triga_envs.host.process_env import ProcessEnv
from triga_envs.host.rules import EARLY_ENDS, Rules

if TYPE_CHECKING:
    from triga.batch import Batch

ImageSize = Annotated[int, within(8, 4096)]
SettleSteps = Annotated[int | None, within(0)]


@dataclass
class SimulatorConfig(EnvConfig):
    """The settings that all simulators share."""

    id: str = MISSING
    """The id of the task to run."""
    num_envs: Slots = 8
    processes: OptionalCount = None
    """The number of simulator processes in each env worker. Unset, there is one for each of the worker's cores."""
    python: str | None = None
    """The Python interpreter, or its venv, that runs the simulator. It needs Python 3.10 and NumPy, and no Triga.
    Unset, it is Triga's own."""
    device: Annotated[str, one_of("auto", "cpu", "gpu")] = "auto"
    """Where the simulator renders. `auto` takes the env worker's GPU if it has one."""
    timeout_s: Positive = 60.0
    """The seconds that a simulator may spend on one reset, step or frame before it is restarted. It has ten times that
    to start."""
    pixels: bool = False
    """Whether the policy observes cameras and the robot's own state, in place of the objects' state."""
    chunk: Count = 1
    """The number of actions that run for each decision of the policy. The cameras render once for each chunk."""
    max_steps: OptionalCount = None
    """The time limit of an episode, in environment steps. Unset, it is the evaluation protocol's, or else the task's
    own."""
    train_max_steps: OptionalCount = None
    """A time limit for training episodes alone. Shorter episodes give more attempts for the same number of steps."""
    early_end: Annotated[str, one_of(*EARLY_ENDS)] = "terminate"
    """What happens when a task reports success or failure. `terminate` ends the episode, `truncate` ends it and
    bootstraps past the end, and `never` goes on to the time limit. `env=gymnasium` refuses `never`, and
    `env=demonstrations` takes only `terminate`."""
    blank_images: bool = False
    """Whether the policy gets black frames, as a control that shows how much it relies on them."""
    video: Annotated[str, one_of("scene", "policy")] = "scene"
    """What videos show: the `scene` as the simulator renders it for people, or the frames that the `policy` gets, with
    its cameras side by side."""
    instructions: str | None = None
    """A JSON, JSON lines or parquet file that gives each task's instruction, such as RLinf's map from task names to
    texts or LeRobot's tasks file. Unset, the simulator's own wording is used."""
    instructions_hint: str | None = None
    """A text with which a recipe says where its checkpoint's instructions can be found. If it is set, a run without
    `env.instructions` is refused with that text."""

    identity: ClassVar[tuple[str, ...]] = ("name", "id")

    @property
    def uses_gpu(self) -> bool:
        return self.device == "gpu" or (self.device == "auto" and self.pixels)

    @property
    def steps_in_processes(self) -> bool:
        return True

    @property
    def longest_episode(self) -> int | None:
        steps = self.train_max_steps or self.max_steps
        return math.ceil(steps / self.chunk) if steps else None

    def validate(self, config: Config) -> Iterator[str]:
        if self.blank_images and self.pixels is False:
            yield "env.blank_images=true has no image to blank, because env.pixels=false."
        if self.video == "policy" and self.pixels is False:
            yield "env.video=policy has no frames to show, because env.pixels=false."
        if self.early_end == "truncate" and getattr(config.algorithm, "at_time_limit", None) == "zero":
            yield "algorithm.at_time_limit=zero would make env.early_end=truncate terminate. Change one of them."
        if self.instructions:
            try:
                read_instructions(self.instructions)
            except UserError as error:
                yield str(error)

    def paths(self) -> dict[str, str | None]:
        return {"env.plugin": getattr(self, "plugin", None), "env.instructions": self.instructions}

    def benchmark_differences(self, protocol: EvalProtocol) -> Iterator[str]:
        for key, value in {"max_steps": None, "blank_images": False, **protocol.env}.items():
            if (mine := getattr(self, key, None)) not in (None, value):
                yield f"env.{key}={mine}"

    def _time_limits(self, decisions: int) -> dict[str, int]:
        """Return the `smoke_limits` that end an episode after this many decisions."""
        keys = ["env.max_steps", "env.train_max_steps"] if self.train_max_steps else ["env.max_steps"]
        return dict.fromkeys(keys, decisions * self.chunk)


def validate_bounds(low: list[Any], high: list[Any]) -> Iterator[str]:
    if len(low) != len(high) or not all(isinstance(bound, int | float | None) for bound in (*low, *high)):
        yield "env.action_low and env.action_high must be lists of numbers, with one for each number of an action."
    elif any(None not in ends and ends[0] > ends[1] for ends in zip(low, high, strict=True)):
        yield "env.action_low must not be above env.action_high."


SimulatorSettings = TypeVar("SimulatorSettings", bound=SimulatorConfig)


class SimulatorBuilder(EnvBuilder[SimulatorSettings]):
    """The base of the builders that start a simulator in child processes."""

    process_mb: int = 100
    slot_mb: ClassVar[int] = 5
    process_gpu_mb: ClassVar[int] = 0
    """Roughly the memory that a simulator's process takes, and that each slot adds."""

    def factory(self) -> Callable[[], Simulator]:
        """Return a function that builds one simulator. It is pickled, and called in the simulator's own process."""
        raise NotImplementedError

    async def start(self, resources: EnvResources) -> Env:
        processes = min(resources.slots, self._processes(resources))
        threads = resources.cores // resources.shards // processes
        launch = ProcessOptions(self.settings.python, self._has_gpu(resources), threads, self.settings.timeout_s)
        rules = replace(self.rules(), keeps_trajectories=resources.keeps_trajectories)
        return await ProcessEnv.start(self.factory(), rules, resources.slots, processes, launch)

    def rules(self) -> Rules:
        settings, protocol = self.settings, self.config.env_settings
        self._check_instructions()
        return Rules(
            chunk=settings.chunk,
            max_steps=settings.max_steps or protocol.get("max_steps"),
            train_max_steps=settings.train_max_steps,
            early_end=settings.early_end,
            eval_early_end=protocol.get("eval_early_end"),
            blank_images=settings.blank_images,
            video=settings.video,
            instructions=read_instructions(settings.instructions) if settings.instructions else None,
        )

    def recorded_episodes(self, path: str, spec: Spec) -> Iterator[Batch]:
        from triga_embodied.simulators.recorded import episodes

        return episodes(path, spec, self.settings.early_end, self.config.run)

    def host_bytes(self, slots: int, cores: int, gpu: bool) -> int:
        processes = min(slots, self.settings.processes or cores)
        return (processes * self.process_mb + slots * self.slot_mb) * 2**20

    def gpu_bytes(self, slots: int, cores: int) -> int:
        return min(slots, self.settings.processes or cores) * self.process_gpu_mb * 2**20

    def _check_instructions(self) -> None:
        settings, config = self.settings, self.config
        is_given = settings.instructions or any(
            getattr(each, "instruction", None) for each in (settings, config.policy)
        )
        if settings.instructions_hint and not is_given and not config.smoke:
            config.run.refuse_unless(
                "instructions",
                "this recipe's checkpoint was trained on other instructions than the simulator's own, and may do far "
                f"worse on these. Set env.instructions to {settings.instructions_hint}.",
            )

    def _processes(self, resources: EnvResources) -> int:
        return max(1, (self.settings.processes or resources.cores) // resources.shards)

    def _has_gpu(self, resources: EnvResources) -> bool:
        present = resources.gpu and self.settings.device != "cpu" and machine.gpu_count() > 0
        if self.settings.device == "gpu" and not present:
            raise UserError("env.device=gpu, but the env worker has no GPU. Set env.device=auto, or see `triga plan`.")
        return present

    def _pick(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in names}
