"""LIBERO's settings and evaluation protocols."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

from triga.config import Config, EvalProtocol
from triga.config.schema import NonNegative, one_of
from triga_embodied.simulators.base import ImageSize, SettleSteps, SimulatorBuilder, SimulatorConfig
from triga_envs import Simulator
from triga_envs.adapters import libero
from triga_envs.adapters.libero import tasks

_SCRIPT = {"image_size": 256, "settle_steps": 10, "settle_gripper": -1, "script_seed": 0, "eval_early_end": "terminate"}
_RLINF = {"settle_steps": 15, "settle_gripper": 0, "max_steps": 512, "eval_early_end": "never"}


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
    starts: Annotated[str, one_of("drawn", "benchmark")] = "drawn"
    """Where training episodes start. `drawn` samples the task's own regions. `benchmark` takes the 50 initial states of
    the evaluation, which is then not held out."""
    settle_steps: SettleSteps = None
    """The number of idle steps before an episode, in which the objects fall into place. Unset, it is as many as the
    evaluation protocol that `eval.protocol` names has."""
    reach_reward: NonNegative = 0.0
    """The reward for each metre that the gripper gains on the task's first object, beside the 1 for success."""
    expert_noise: NonNegative = 0.0
    """The standard deviation of the noise that is added to the expert's actions as they run. Its labels stay clean, so
    its demonstrations show how to recover from mistakes."""

    builder = f"{__name__}:LiberoBuilder"
    advice: ClassVar[Mapping[str, str]] = {"no reward": "Shape it, as env.reach_reward=1 does"}
    protocols: ClassVar[tuple[EvalProtocol, ...]] = (
        EvalProtocol("openvla", env=_SCRIPT),
        EvalProtocol("openpi", env=_SCRIPT | {"script_seed": 7}),
        EvalProtocol("rlinf", temperature=1.6, env=_SCRIPT | _RLINF),
    )

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if not self.pixels:
            yield "env=libero shows its objects only to cameras. Set env.pixels=true."
        if self.starts == "benchmark" and (own := self._own_files()):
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

    process_mb = 2000
    slot_mb = 1
    process_gpu_mb = 900  # A suite's ten scenes take at most this much when they are drawn in software.

    def factory(self) -> Callable[[], Simulator]:
        protocol = self.config.env_settings
        options = {name: protocol[name] for name in ("settle_steps", "settle_gripper", "script_seed")}
        options |= self._pick("image_size", "wrist_camera", "detail", "starts", "reach_reward", "expert_noise")
        return partial(libero.make, self.settings.id, **options)
