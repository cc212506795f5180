"""The settings of a run's teacher: the policy at `teacher.path`, in the run's own environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from omegaconf import OmegaConf

from triga import builders
from triga.config import Config, HFEngineConfig, PolicyConfig, TorchTrainerConfig, recipes
from triga.config.algorithm import PRESETS
from triga.config.overrides import assign, flatten, instantiate, parse, to_override, typed_section
from triga.config.schema import validate_values
from triga.config.sections import TeacherConfig, WarmupConfig
from triga.results import exports
from triga.results.folder import RunFolder, is_checkpoint
from triga_envs import UserError


class TeacherSettings(NamedTuple):
    """The settings that build a teacher, and the folder with any trained weights for it."""

    config: Config
    """The run's settings, with the teacher as their policy."""
    weights: Path | None
    """The folder of a `policy.safetensors` to load once that policy is built, if there is one."""


@contextmanager
def naming_teacher_keys() -> Iterator[None]:
    """Say that a mistake which the body finds in a policy is the teacher's, and name the keys that mend it."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("policy.path", "teacher.path").replace("policy.weights", "teacher.path")
        raise UserError(f"the teacher: {message.replace(' policy.', ' teacher.policy.')}") from None


@naming_teacher_keys()
def settings(config: Config) -> TeacherSettings:
    """Return the teacher's settings. No weights are read."""
    if config.reward_model:
        return TeacherSettings(_around(config.reward_model, config), None)
    folder = RunFolder(Path(str(config.teacher.path)))
    if folder.is_run() or is_checkpoint(folder.path):
        raise UserError(f"teacher.path={folder.path} may still change. Make an export of it, with `triga export`.")
    given = flatten(config.teacher.policy, "policy.")
    overrides = [to_override(key, value) for key, value in given.items()]
    if card := exports.read_card(folder.path):
        policy = recipes.load_export(card, ["engine=hf", *overrides]).policy
        policy.compile = given.get("policy.compile", config.policy.compile)
    else:
        policy = _overridden(config.policy.as_teacher(str(config.teacher.path)), overrides)
    if config.collecting.teacher_scores and "distillation" not in policy.trained_by:
        raise UserError(f"policy={policy.name} gives no log-probs for another's actions. Use algorithm=dagger.")
    own = _around(policy, config)
    if faults := list(validate_values(policy, "teacher.policy.")) or list(policy.validate(own) if card is None else ()):
        raise UserError("\n".join(faults))
    return TeacherSettings(own, builders.policy(own).open_export(folder.path, given) if card else None)


def _around(policy: PolicyConfig, config: Config) -> Config:
    return replace(
        config,
        policy=policy,
        algorithm=PRESETS["grpo"],  # It asks for no critic, and no head that the teacher's weights would lack.
        engine=HFEngineConfig(batch_decisions=config.engine.batch_decisions),
        trainer=TorchTrainerConfig(precision=config.trainer.precision),
        run=replace(config.run, init_from=None),
        warmup=WarmupConfig(),
        teacher=TeacherConfig(),
    )


def _overridden(policy: PolicyConfig, overrides: list[str]) -> PolicyConfig:
    tree = OmegaConf.create({"policy": typed_section(policy)})
    if faults := list(assign(tree, {override.key_or_group: override for override in map(parse, overrides)})):
        raise UserError("\n".join(f"teacher.{fault}" for fault in faults))
    return instantiate(tree)["policy"]
