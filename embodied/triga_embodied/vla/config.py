"""The settings that every family of published VLAs has. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar

from omegaconf import MISSING

from triga.config import Config, PolicyConfig
from triga.config.schema import Natural, above, one_of, within
from triga.results import exports
from triga_embodied.vla.checkpoints import files, lerobot
from triga_embodied.vla.checkpoints.conventions import ConventionFiles
from triga_envs import UserError
from triga_envs.adapters.cameras import observation_keys

Freeze = Annotated[str, one_of("nothing", "vision", "backbone")]
Resize = Annotated[str, one_of("jpeg_lanczos", "bicubic", "pillow", "pad", "lerobot")]
Normalize = Annotated[str, one_of("quantiles", "extremes", "std")]
MAX_CAMERA_COUNT = 3
"""The largest value of `policy.cameras`. `policy.camera_keys` can list more."""
Cameras = Annotated[int, within(1, MAX_CAMERA_COUNT)]


@dataclass
class VLAConfig(PolicyConfig):
    """The settings that every published VLA has."""

    path: str = MISSING
    """The checkpoint to start from, as a hub name or a folder. `BASE+ADAPTER` merges a PEFT adapter into it, and
    `BASE+global_step_N` gives it the weights that RLinf has trained from it."""
    lora_rank: Natural = 0
    """The rank of the LoRA adapter on each linear layer that is not frozen. At 0 there are no adapters, and those
    layers train whole."""
    lora_alpha: Annotated[float | None, above(0)] = None
    """LoRA's alpha, which scales the adapters by alpha over the rank. Unset, it equals the rank."""
    freeze: Freeze = "nothing"
    """What does not train. `vision` is the vision towers. `backbone` is everything but OpenVLA's heads, or everything
    but a flow policy's action expert and its projections."""
    instruction: str | None = None
    """A text that the policy gets in place of the environment's instruction."""
    conventions: Annotated[str, one_of("checkpoint", "config")] = "checkpoint"
    """Where image and action conventions come from when `policy.path` is an export, or LeRobot's or GR00T's:
    `checkpoint` uses those stored in it, and `config` uses these settings."""

    cameras: Cameras = 1
    """The number of cameras that the network reads: the main one first, and then the wrists'."""
    camera_keys: list[str] | None = None
    """The observations that the network reads as its cameras, in its own order, such as `[wrist_image, image]`. It
    takes the place of `policy.cameras`."""
    rotate: bool = False
    """Whether the network sees frames turned by 180°. Otherwise it sees them upright, whichever way the simulator
    renders."""
    resize: Resize = "pillow"
    """How frames are resized. `jpeg_lanczos` is as OpenVLA's authors do on LIBERO, `bicubic` as RLinf does, `pillow` as
    OpenVLA's processor does, `pad` as openpi does, and `lerobot` as LeRobot does."""
    crop: Annotated[float, within(0.1, 1)] = 1.0
    """The share of each frame's area that is kept, at its centre."""
    augment: Annotated[str, one_of("none", "openvla", "openpi")] = "none"
    """The random crops and colour changes for the frames of demonstrations, named after their authors. `openvla` is
    also OFT's. It goes with `policy.crop=0.9`, which then applies only to frames that are not augmented."""
    statistics: str = "checkpoint"
    """Where the statistics that normalise actions and state come from: `checkpoint`, the path of a JSON file, `fit` to
    measure them on env=demonstrations, or `unit` to scale nothing."""
    statistics_key: str | None = None
    """Which of several sets of statistics to use, by OpenVLA's data set name or openpi's asset id. Unset, there must be
    only one."""
    action_units: Annotated[str, one_of("robot", "environment")] = "robot"
    """The units of the actions' statistics. `robot` is the commands themselves, which no environment scales again.
    `environment` is -1 to 1 wherever an environment has bounds. `policy.statistics=unit` always means that."""
    normalize: Normalize = "quantiles"
    """Which statistics normalise actions and state: their 1% and 99% quantiles, their extremes, or their mean and
    standard deviation."""
    delta_dims: Natural = 0
    """The number of leading action dimensions that the network predicts relative to the robot's state."""
    action_dims: list[int] | None = None
    """The dimensions of the network's action that the robot takes, counted from 0. Unset, it takes all."""
    state_dims: list[int] | None = None
    """The dimensions of the robot's state that the network takes, counted from 0. Unset, it takes all."""
    gripper: Annotated[str, one_of("none", "libero", "bridge")] = "none"
    """The simulator whose gripper command the last action dimension is turned into, from 0 for closed and 1 for
    open."""

    builder = "triga_embodied.builders:VLABuilder"
    network: ClassVar[str]
    """`module:Class` of the family's `VLA`."""
    outline: ClassVar[str]
    """`module:function` that gives the family's `footprint.Outline`, from its settings and the run's."""
    sampling_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that an export records for serving, and that a recipe which starts from it chooses afresh."""
    exported_keys: ClassVar[tuple[str, ...]] = (
        *("cameras", "camera_keys", "rotate", "resize", "crop", "statistics", "statistics_key"),
        *("action_units", "normalize", "delta_dims", "action_dims", "state_dims", "gripper"),
    )
    """The conventions: settings that the weights were trained with, and that an export records."""
    identity: ClassVar[tuple[str, ...]] = ("name", "path", "lora_rank", "lora_alpha", "freeze")
    advice: ClassVar[Mapping[str, str]] = {
        "saturation": "Check that policy.statistics, policy.statistics_key and policy.normalize give this robot's "
        "scale, or lower rollout.temperature"
    }
    eps: ClassVar[float] = 1e-8
    """A number that is added to each range of the statistics, so that none is zero."""
    pads_actions: ClassVar[bool] = False
    """Whether the network pads state and actions to a size of its own."""
    clips: ClassVar[bool] = False
    """Whether normalised states and actions are clipped to between -1 and 1."""
    signature_modules: ClassVar[tuple[str, ...]]
    """The modules by which this family's checkpoints are recognised. Any one of them is enough."""

    @property
    def action_horizon(self) -> int | None:
        """The number of actions that one pass predicts. None stands for `env.chunk`."""
        return getattr(self, "horizon", 1)

    @property
    def observed_cameras(self) -> list[str]:
        return list(self.camera_keys or observation_keys(self.cameras))

    @property
    def uses_state(self) -> bool:
        return False

    @property
    def gives_commands(self) -> bool:
        card = exports.read_card(Path(files.parts(self.path)[0]).expanduser()) if self._is_export() else None
        if card:
            return card["policy"].get("action_units") == "robot"
        return self.action_units == "robot" and self.statistics != "unit"

    @property
    def inherited_keys(self) -> tuple[str, ...]:
        return self.exported_keys

    def read_files(self, folder: Path) -> ConventionFiles | None:
        """Return a checkpoint's own record of its conventions, if it has one."""
        return lerobot.LeRobotFiles.read(folder) if lerobot.policy_type(folder) == self.name else None

    def start_from(self, export: str) -> None:
        """Start from an export whose conventions these settings have inherited, but for any that the user has set."""
        self.path, self.conventions = export, "config"

    def continue_rlinf(self, checkpoint: str) -> None:
        """It holds only weights, so `path` still gives the sizes, the tokenizer and the statistics."""
        if self.path == checkpoint:
            raise UserError(f"{checkpoint} is RLinf's, and holds only weights. Set policy.path to its starting model.")
        self.path = f"{self.path.removesuffix(f'+{checkpoint}')}+{checkpoint}"

    def as_teacher(self, path: str) -> VLAConfig:
        return replace(self, path=path, lora_rank=0)

    def validate(self, config: Config) -> Iterator[str]:
        yield from files.validate(self.path)
        if getattr(config.env, "pixels", True) is False:
            yield f"policy={self.name} needs a camera. Set env.pixels=true."
        if self.statistics == "fit" and config.env.name != "demonstrations" and not self._is_export():
            yield "policy.statistics=fit needs env=demonstrations. For a scripted expert, set policy.statistics=unit."
        if self.statistics not in ("checkpoint", "fit", "unit") and not Path(self.statistics).expanduser().is_file():
            yield f"policy.statistics={self.statistics} is not a file, nor one of: checkpoint, fit, unit."
        if {"", ".."} & set((self.statistics_key or "none").split("/")):
            yield f"policy.statistics_key={self.statistics_key} is not a name. A file goes in policy.statistics."
        if self.camera_keys is not None:
            cameras = {key for key in self.camera_keys if key.endswith("image")}
            if len(cameras) < max(1, len(self.camera_keys)):
                yield f"policy.camera_keys={self.camera_keys} must list different cameras, as in [wrist_image, image]."
        for key in ("action_dims", "state_dims"):
            if (dims := getattr(self, key)) is not None and (len(set(dims)) < max(1, len(dims)) or min(dims) < 0):
                yield f"policy.{key}={dims} must list different dimensions, counted from 0."

    def unused_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        if not self.lora_rank:
            yield "policy.lora_alpha", "policy.lora_rank=0"
        if not config.algorithm.fits_labels and not config.warmup.episodes:
            yield "policy.augment", f"algorithm={config.algorithm.name}"

    def paths(self) -> dict[str, str | None]:
        base, *additions = files.parts(self.path)
        added = zip(("policy.path's adapter", "policy.path's third part"), additions, strict=False)
        return {"policy.path": base, **dict(added), "policy.statistics": self.statistics}

    def _is_export(self) -> bool:
        return self.conventions == "checkpoint" and Path(files.parts(self.path)[0], exports.CARD).expanduser().exists()
