"""LIBERO's settings and evaluation protocols."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

from triga.config import Config, EvalProtocol, PolicyConfig
from triga.config.schema import NonNegative, one_of
from triga_embodied.simulators.base import ImageSize, SettleSteps, SimulatorBuilder, SimulatorConfig
from triga_embodied.simulators.libero_suites import for_suite
from triga_envs import Simulator
from triga_envs.adapters import libero
from triga_envs.adapters.libero import tasks

_SCRIPT = {"image_size": 256, "settle_steps": 10, "settle_gripper": -1, "script_seed": 0, "eval_early_end": "terminate"}
_PROCESS_MB = {"default": 800, "libero_10": 1700, "several": 2000}
"""What a process takes once it has drawn each of a suite's scenes in software."""
_RLINF_STEPS = {"default": 240, "libero_goal": 320, "libero_10": 480}
_RLINF_STEPS_OF = {
    "openvla": {"default": 512},
    "openvla_oft": {"default": 512},
    "groot": _RLINF_STEPS | {"default": 256},
}


@dataclass
class LiberoConfig(SimulatorConfig):
    """The settings of `env=libero`."""

    name: str = "libero"
    id: str = "libero_spatial"
    """LIBERO's suites, or their tasks by number or name, joined with +, as in `libero_goal`, `spatial+10/3` or
    `libero_130`. `spatial_pro` is LIBERO-PRO's four perturbations of a suite, `spatial_swap` one of them, and
    `libero_pro` all sixteen. `FILE.bddl` is a task of your own."""
    pixels: bool = True
    image_size: ImageSize = 256
    """The side of each square frame, in pixels."""
    wrist_camera: bool = True
    """Whether the wrist camera is rendered. Turn it off for a policy that does not look at it."""
    detail: Annotated[str, one_of("full", "coarse")] = "full"
    """The meshes that are drawn. `full` gives the benchmark's frames. `coarse` simplifies them, which makes a frame up
    to ten times cheaper in software. The physics are the same."""
    starts: Annotated[str, one_of("drawn", "benchmark", "first")] = "drawn"
    """Where training episodes start. `drawn` samples the task's own regions. `benchmark` takes the 50 initial states of
    the evaluation, which is then not held out. Under `first`, every episode of both has the first of those."""
    settle_steps: SettleSteps = None
    """The number of idle steps before an episode, in which the objects fall into place. Unset, it is as many as the
    evaluation protocol that `eval.protocol` names has."""
    reach_reward: NonNegative = 0.0
    """The reward for each metre that the gripper gains on the task's first object, beside the 1 for success."""
    step_penalty: NonNegative = 0.0
    """What each step costs. At 1, a return counts the steps to success, as DSRL's authors have it."""
    expert_noise: NonNegative = 0.0
    """The standard deviation of the noise that is added to the expert's actions as they run. Its labels stay clean, so
    its demonstrations show how to recover from mistakes."""

    builder = f"{__name__}:LiberoBuilder"
    advice: ClassVar[Mapping[str, str]] = {"no reward": "Shape it, as env.reach_reward=1 does"}

    def protocols(self, policy: PolicyConfig) -> tuple[EvalProtocol, ...]:
        """RLinf evaluates each policy and suite for a time of its own, and samples only from action tokens."""
        has_tokens = policy.name in ("openvla", "openvla_oft")
        steps = for_suite(_RLINF_STEPS_OF.get(policy.name, _RLINF_STEPS), self.id)
        rlinf = {"settle_steps": 15, "settle_gripper": 0 if has_tokens else -1, "max_steps": steps}
        return (
            EvalProtocol("openvla", env=_SCRIPT),
            EvalProtocol("openpi", env=_SCRIPT | {"script_seed": 7}),
            EvalProtocol("rlinf", 1.6 if has_tokens else 0.0, _SCRIPT | rlinf | {"eval_early_end": "never"}),
        )

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if not self.pixels:
            yield "env=libero shows its objects only to cameras. Set env.pixels=true."
        if self.starts != "drawn" and (own := self._own_files()):
            yield f"{own[0]} has none of the benchmark's initial states. Set env.starts=drawn."

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {f"env.id[{index}]": file for index, file in enumerate(self._own_files())}

    def benchmark_differences(self, protocol: EvalProtocol) -> Iterator[str]:
        yield from super().benchmark_differences(protocol)
        if self.detail != "full":
            yield f"env.detail={self.detail}"

    def _own_files(self) -> list[str]:
        return [part for part in tasks.parts(self.id) if tasks.is_file_name(part)]

    def smoke_limits(self) -> dict[str, int]:
        return self._time_limits(2)


class LiberoBuilder(SimulatorBuilder[LiberoConfig]):
    """The builder of `env=libero`."""

    slot_mb = 1
    process_gpu_mb = 900  # A suite's ten scenes take at most this much when they are drawn in software.

    def __init__(self, settings: LiberoConfig, config: Config) -> None:
        super().__init__(settings, config)
        self.process_mb = for_suite(_PROCESS_MB, settings.id)

    def factory(self) -> Callable[[], Simulator]:
        protocol = self.config.env_settings
        options = {name: protocol[name] for name in ("settle_steps", "settle_gripper", "script_seed")}
        options |= self._pick("image_size", "wrist_camera", "detail", "starts")
        options |= self._pick("reach_reward", "step_penalty", "expert_noise")
        return partial(libero.make, self.settings.id, **options)
