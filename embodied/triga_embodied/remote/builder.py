"""Starting `env=remote`."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from triga.batch import Batch
from triga.builders import KEY_VARIABLE, Address, EnvBuilder, EnvResources
from triga.results import exports
from triga.results.folder import RunFolder
from triga.workers import transfer
from triga_embodied.config import GaussianConfig
from triga_embodied.remote.env import RemoteEnv, RemoteOptions
from triga_embodied.request_format import RequestFormat
from triga_embodied.simulators import recorded
from triga_embodied.simulators.remote import RemoteConfig
from triga_embodied.success import classifier
from triga_embodied.vla.config import VLAConfig
from triga_envs import Env, Spec, UserError
from triga_envs.actions import ActionRange, ActionScale
from triga_envs.protocol import one_slot_each


class RemoteBuilder(EnvBuilder[RemoteConfig]):
    """The builder of `env=remote`."""

    async def start(self, resources: EnvResources) -> Env:
        settings, config = self.settings, self.config
        spec = replace(self.read_spec(), partitions=one_slot_each(resources.slots))
        self._check_exploration(spec)
        requests = RequestFormat(
            config.policy.name, spec, spec.shapes, resizes=not isinstance(config.policy, VLAConfig)
        )
        address = Address(settings.host, settings.port, os.environ.get(KEY_VARIABLE))
        folder = RunFolder(Path(str(config.run.dir))).recordings("robots")
        reads_back = config.collecting.corrections != "left out"
        options = RemoteOptions(address, folder, settings.fps, settings.max_steps, reads_back, self._classifier(spec))
        return RemoteEnv(spec, requests, options)

    def _check_exploration(self, spec: Spec) -> None:
        """Noise and tanh that suit changes of position throw an arm about if its actions are positions.

        Nothing says which they are, so a trained Gaussian policy gets neither unasked.
        """
        config, policy = self.config, self.config.policy
        if not (isinstance(policy, GaussianConfig) and policy.weights and spec.action_ranges):
            return
        if getattr(policy, "head", "gaussian") != "gaussian" or config.algorithm.family == "dagger":
            return
        card = exports.read_card(Path(policy.weights).expanduser())
        if card and policy.is_squashed(config) and not card["policy"].get("squash"):
            config.run.refuse_unless(
                "squash",
                "the weights to start from were not squashed, so tanh would pull each command towards the middle of "
                "its bounds, and a joint's position would drift there. Fine-tune them with policy.squash=true.",
            )
        if not config.is_chosen("policy.log_std"):
            half_range = max((high - low) / 2 for low, high in (each.span for each in spec.action_ranges))
            raise UserError(
                f"policy.log_std={policy.log_std:g} would add noise of {half_range * math.exp(policy.log_std):.3g} to "
                "the robot's commands, in their own units. Set it to what the robot can bear: "
                f"{math.log(0.01):.1f} gives {half_range * 0.01:.3g}, which suits joints' positions."
            )

    def _classifier(self, spec: Spec) -> classifier.SuccessClassifier | None:
        if not self.settings.success_classifier:
            return None
        loaded = classifier.load(self.settings.success_classifier, self.config.run)
        if missing := [camera for camera in loaded.cameras if camera not in spec.shapes]:
            raise UserError(f"env.success_classifier reads `{missing[0]}`. Add that camera to env.observations.")
        return loaded

    def read_spec(self) -> Spec:
        """The robots stand in for whatever the policy was trained on, unless the settings describe them otherwise."""
        settings = self.settings
        spec = transfer.source_spec(self.config) or Spec(["robot"], range(1), range(0), 0)
        if settings.observations:
            shapes = {key: tuple(shape) for key, shape in settings.observations.items()}
            spec = replace(spec, shapes=shapes)
        if settings.action_low:
            bounds = zip(settings.action_low, settings.action_high or (), strict=True)
            ranges = tuple(ActionRange(low, high, "float32") for low, high in bounds)
            spec = replace(spec, action_ranges=ranges, action_shape=(len(ranges),), choices=())
        if not (spec.shapes and spec.action_shape) or spec.action_ranges is None:
            raise UserError(
                "env=remote does not know its robot. Set run.init_from to a run or an export for that robot, or else "
                "env.observations, env.action_low and env.action_high."
            )
        if not spec.action_ranges:
            remedy = "Set" if self.config.policy.gives_commands else "Fine-tune it with"
            raise UserError(
                "the policy has no bounds, so nothing would limit the commands that it explores with. "
                f"{remedy} env.action_low and env.action_high."
            )
        limits = ActionScale(spec.action_ranges, spec.choices).saturation_limits()
        return replace(spec, chunk=settings.chunk, saturation_limits=limits, replay_safe=False)

    def recorded_episodes(self, path: str, spec: Spec) -> Iterator[Batch]:
        """A robot has no task's name to compare with the data set's."""
        run = self.config.run
        return recorded.episodes(path, spec, "terminate", replace(run, allow=[*run.allow, "other_task"]))
