"""A checkpoint's conventions, fitted to an environment: raw observations in, and the robot's commands out."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from triga import UserError, builders
from triga.capabilities import IS_BAD
from triga.config import Config
from triga.device import upload
from triga.ragged import Columns, size
from triga.results import exports
from triga_embodied.simulators.demonstrations import DemonstrationsBuilder
from triga_embodied.validation import warn_of_unread_cameras
from triga_embodied.vla.checkpoints import lerobot, statistics
from triga_embodied.vla.checkpoints.statistics import Statistics
from triga_embodied.vla.config import VLAConfig
from triga_embodied.vla.robot import images
from triga_embodied.vla.robot.augmentation import AUGMENTATIONS
from triga_embodied.vla.robot.transforms import Bounds, ClippedScale, Delta, Gripper, Scale, Select, Transform
from triga_envs import Spec

AUGMENTATION_KEYS = "augmentation_keys"
"""The column by which an observation asks for its frames to be augmented."""
_OPENS = {"libero": -1, "bridge": 1}

_BAD_MARK = "Advantage: negative. "
"""It comes before the instruction, where a limit on the prompt's length cannot cut it off."""


class Robot(nn.Module):
    """The adapter that converts between an environment's observations and commands, and a network's inputs and outputs.

    Its `action_dims` and `state_dims` count the network's dimensions.
    """

    letterbox = images.Letterbox()
    """How the network resizes frames under `policy.resize=lerobot`. A family with another image size sets its own."""
    resize_on_host: Callable[[Tensor], Tensor] | None = None
    """A family's own resize, for one whose checkpoints each say how it is done."""

    def __init__(self, config: VLAConfig, spec: Spec, folder: Path, run_config: Config) -> None:
        super().__init__()
        self._config, self._task, self._rotates = config, spec.tasks[0], spec.upside_down != config.rotate
        self.cameras, self.chunk = tuple(config.observed_cameras), spec.chunk
        self._bounds = spec.action_ranges if config.gives_commands else ()
        is_scaled = spec.action_ranges is None or any(each.span != (-1, 1) for each in spec.action_ranges)
        self.action_units = "environment" if is_scaled and not config.gives_commands else "robot"
        """The units that its statistics are really in."""
        self._branches = bool(run_config.run.init_from)
        self._files = config.read_files(folder)
        self._statistics_are_padded = config.pads_actions and not self._files
        self.reads = list(self.cameras)
        if config.uses_state or config.delta_dims > 0:
            self.reads.append("state")
        self.state_dims = self._check(spec, folder)
        if config.instruction is None and "instruction" in spec.shapes:
            self.reads.append("instruction")
        elif config.instruction is None and not (run_config.smoke or self._branches or run_config.algorithm.imitates):
            reason = f"{self._task} has no instruction, so the policy would get its name. Set policy.instruction."
            run_config.run.refuse_unless("instructions", reason)
        warn_of_unread_cameras(config.name, spec, self.reads)

        self.action_dims = max(config.action_dims) + 1 if config.action_dims else spec.action_shape[0]
        self.key, self.statistics = self._find_statistics(folder, run_config)
        covered = self._covered("action", self.action_dims, bool(config.action_dims))
        self.action_dims = self.action_dims if self._statistics_are_padded else covered
        self._moves = nn.ModuleList([self._scale("action", self.action_dims), *self._conversions()])
        if config.uses_state:
            self._covered("state", self.state_dims, False)
            self._state = self._scale("state", self.state_dims)

    @property
    def host_cameras(self) -> tuple[str, ...]:
        """The cameras whose frames are first needed on the host, where the JPEG codec and OpenCV are."""
        return self.cameras if self._config.resize == "jpeg_lanczos" or self.resize_on_host else ()

    def frames(self, obs: Columns, device: torch.device) -> Tensor:
        """Turn, resize and crop each camera's frames on `device`. Return [decisions, cameras, height, width, 3]."""
        keys = obs.get(AUGMENTATION_KEYS)
        crop = self._config.crop if keys is None else 1.0  # An augmentation makes a crop of its own.

        def prepare(frames: Tensor) -> Tensor:
            frames = frames.to(torch.uint8)
            if self._config.resize == "jpeg_lanczos":
                frames = images.jpeg(frames, turn=self._rotates)
            elif self._rotates:
                frames = frames.flip(1, 2)
            if self.resize_on_host:
                frames = self.resize_on_host(frames.cpu())
            frames = images.RESIZES[self._config.resize](upload(frames, device))
            return images.crop(frames, crop) if crop < 1 else frames

        views = [prepare(obs[camera]) for camera in self.cameras]
        if len({view.shape for view in views}) > 1:  # They share a column, so they cannot be left as they came.
            views = [self.letterbox(view).round().to(torch.uint8) for view in views]
        frames = torch.stack(views, 1)
        return frames if keys is None else AUGMENTATIONS[self._config.augment](frames, upload(keys, device))

    def instructions(self, obs: Columns) -> list[str]:
        if "instruction" in self.reads:
            texts = [bytes(row).decode() for row in obs["instruction"].tuples()]
        else:
            texts = [self._task if self._config.instruction is None else self._config.instruction] * size(obs)
        if IS_BAD not in obs:
            return texts
        return [_BAD_MARK * is_bad + text for text, is_bad in zip(texts, obs[IS_BAD].tolist(), strict=True)]

    def state(self, obs: Columns) -> Tensor:
        """Return the robot's state, normalised, in float64."""
        return self._state.inverse(raw := self._raw_state(obs), raw)

    def commands(self, actions: Tensor, obs: Columns) -> Tensor:
        """Turn the network's normalised [decisions, horizon, dimensions or more] actions into the robot's commands.

        Only the first `chunk` actions and the robot's own dimensions are kept.
        """
        actions, state = actions[:, : self.chunk, : self.action_dims].double(), self._raw_state(obs)
        for move in self._moves:
            actions = move(actions, state)
        return actions.float()

    def targets(self, chunks: Tensor, obs: Columns, horizon: int) -> Tensor:
        """Return what the network should give for a demonstrated chunk, in float64.

        Its last action fills the horizon.
        """
        steps = torch.arange(horizon, device=chunks.device).clamp(max=chunks.shape[1] - 1)
        return _undo(self._moves, chunks[:, steps].double(), self._raw_state(obs))

    def keep_fitted_statistics(self, stored: Mapping[str, Tensor]) -> None:
        """Take the scales that a run was trained with, in place of any that have been fitted again since."""
        fitted = self.state_dict()
        if all(torch.allclose(stored[name], scale, rtol=1e-9, atol=1e-12) for name, scale in fitted.items()):
            return
        self.load_state_dict(stored)
        scales = {"action": self._moves[0], **({"state": self._state} if self._config.uses_state else {})}
        for what, scale in scales.items():
            assert isinstance(scale, Scale)
            self.statistics[what] = {**self.statistics[what], **scale.figures()}

    def unapplied_by_others(self, applied: Mapping[str, Any]) -> list[str]:
        """Name the conventions that another program would leave out, given the settings that it does apply."""
        config, applied = self._config, {"rotate": False, "action_dims": None, "state_dims": None, **applied}
        differing = [
            f"policy.{k}={mine}" for k, value in applied.items() if (mine := getattr(config, k, value)) != value
        ]
        return differing + (["scaling to the actions' bounds"] if self.action_units == "environment" else [])

    def _raw_state(self, obs: Columns) -> Tensor:
        state = obs["state"].double() if "state" in self.reads else torch.zeros(())
        return state[:, list(self._config.state_dims)] if self._config.state_dims and state.dim() else state

    def _check(self, spec: Spec, folder: Path) -> int:
        """Check that the environment gives what the network reads, and return the size of the state that is read."""
        config = self._config
        if len(spec.action_shape) != 1 or any(spec.choices):
            raise UserError(f"policy={config.name} needs an environment whose actions are vectors of real numbers.")
        if config.resize == "lerobot" and config.crop < 1:
            raise UserError(f"policy.crop={config.crop} does not go with policy.resize=lerobot, which crops nothing.")
        if absent := [key for key in self.reads if key not in spec.shapes]:
            fix = " On LIBERO, set env.wrist_camera=true." if absent[0] == "wrist_image" else ""
            if absent[0] in self.cameras and config.conventions == "checkpoint" and exports.read_card(folder):
                fix += f" This export reads {', '.join(self.cameras)}, unless policy.conventions=config."
            elif absent[0] in self.cameras and config.camera_keys:
                fix += " policy.camera_keys chooses its cameras."
            elif absent[0] in self.cameras[1:]:
                fix += f" If it was trained with fewer, set policy.cameras={self.cameras.index(absent[0])}."
            raise UserError(f"policy={config.name} needs `{absent[0]}`, but {self._task} gives {[*spec.shapes]}.{fix}")
        if config.action_dims and len(config.action_dims) != spec.action_shape[0]:
            count = len(config.action_dims)
            raise UserError(f"policy.action_dims names {count} dimensions. {self._task} takes {spec.action_shape[0]}.")
        if "state" not in self.reads:
            return 0
        if max(config.state_dims or [0]) >= (offered := spec.shapes["state"][0]):
            raise UserError(f"policy.state_dims goes past the {offered} numbers in the state of {self._task}.")
        count = len(config.state_dims or range(offered))
        if config.delta_dims > min(count, spec.action_shape[0]):
            raise UserError(f"policy.delta_dims={config.delta_dims} is more than the actions or the state have.")
        return count

    def _conversions(self) -> list[Transform]:
        """Return the transforms from the data set's units to the robot's."""
        config, moves = self._config, list[Transform]()
        moves += [Delta(config.delta_dims)] if config.delta_dims else []
        moves += [Select(config.action_dims, self.action_dims)] if config.action_dims else []
        moves += [Gripper(_OPENS[config.gripper])] if config.gripper in _OPENS else []
        return moves + ([Bounds(self._bounds)] if self._bounds else [])

    def _scale(self, what: str, dimensions: int) -> Scale:
        """Return the transform that normalises the action or the state.

        A run's checkpoints keep statistics that were fitted, since the data set may change.
        """
        config = self._config
        eps = lerobot.EPS if self._files else config.eps
        kind = ClippedScale if config.clips else Scale
        return kind(self.statistics[what], config.normalize, eps, dimensions, config.statistics == "fit")

    def _covered(self, what: str, needed: int, may_exceed: bool) -> int:
        covered = Scale.length(self.statistics.get(what), self._config.normalize, what)
        if covered < needed or (covered > needed and not may_exceed and not self._statistics_are_padded):
            fix = f"policy.{what}_dims chooses the dimensions to use. policy.statistics_key chooses other statistics."
            if covered < needed and what == "action":
                fix = "In ManiSkill, env.kwargs.control_mode=pd_ee_delta_pose gives a Panda 7."
            if self._branches or self._files:
                fix += " For a new robot, set policy.statistics to fit, on demonstrations, or to unit."
            raise UserError(
                f"the statistics {self.key} are for {covered} numbers of {what}, but {self._task} has {needed}. {fix}"
            )
        return covered

    def _find_statistics(self, folder: Path, run_config: Config) -> tuple[str, Statistics]:
        source, key = self._config.statistics, self._config.statistics_key
        if source == "checkpoint" and self._files:
            return key or "default", self._files.statistics()
        if source == "checkpoint":
            return statistics.in_checkpoint(folder, key)
        if source not in ("fit", "unit"):
            return statistics.in_file(Path(source).expanduser(), key)
        if source == "unit":
            action, state = statistics.unit(self.action_dims), statistics.unit(self.state_dims)
        else:
            demonstrations = builders.env(run_config)
            assert isinstance(demonstrations, DemonstrationsBuilder)
            chunks, states = (torch.from_numpy(rows).double() for rows in demonstrations.sample())
            states = states[:, list(self._config.state_dims)] if self._config.state_dims else states
            gripping = (Bounds(self._bounds).inverse(chunks, states) if self._bounds else chunks)[..., -1]
            if self._config.gripper == "libero" and 0 <= gripping.min() < gripping.max():
                raise UserError(
                    "policy.gripper=libero takes a gripper that opens at -1 and closes at 1, but in these "
                    "demonstrations it is never negative. To learn it as it is recorded, set policy.gripper=none."
                )
            action = statistics.measure(_undo(self._conversions(), chunks, states).flatten(0, 1).numpy())
            state = statistics.measure(states.numpy()) if states.numel() else {}
        if not self._config.pads_actions:  # OpenVLA's gripper is not scaled
            gripper = (self._config.action_dims or range(self.action_dims))[-1]
            action["mask"] = [dim != gripper or self._config.gripper == "none" for dim in range(self.action_dims)]
        return key or "default", {"action": action} | ({"state": state} if state.get("mean") else {})


def _undo(moves: Iterable[nn.Module], actions: Tensor, state: Tensor) -> Tensor:
    for move in reversed(list(moves)):
        assert isinstance(move, Transform)
        actions = move.inverse(actions, state)
    return actions
