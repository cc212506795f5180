"""An RLinf job's settings, as Hydra composes them, and the verdict on those that no part of the recipe has taken."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from triga.config import references
from triga.config.overrides import flatten, literal
from triga.converting import Account, matches
from triga_envs.errors import UserError

_ABOUT_RLINFS_WORKERS = {
    "how the work is divided": "*group_name|*offload*|*micro_batch_size|actor.fsdp_config.*|actor.training_backend|"
    "weight_syncer.*|rollout.*backend|rollout.gpu_memory_utilization|rollout.rollout_queue_size|rollout.collect_*|"
    "*num_env_subprocess|algorithm.rollout_store_size_per_rank|algorithm.replay_buffer.enable_cache",
    "speed": "rollout.enable_cuda_graph|rollout.enable_torch_compile|rollout.enforce_eager|*.attn_implementation|"
    "*.low_cpu_mem_usage|*.skip_intermediate_obs_in_chunk|*.init_params.sim_backend",
    "logs, videos and saved episodes": "*.video_cfg.*|runner.per_worker_log*|*.data_collection.*|*.render_mode|"
    "*.human_render_camera_configs.*|algorithm.replay_buffer.auto_save",
    "which random numbers are drawn": "env.*.seed|*.use_ordered_reset_state_ids|*.use_fixed_reset_state_ids",
}
"""The keys that cannot change the result, by what they are about."""
_UNREAD = (
    "algorithm.kl_beta|algorithm.kl_penalty|algorithm.loss_agg_func|algorithm.ratio_clip_eps|algorithm.reward_coef|"
    "algorithm.*rollout_epoch|algorithm.length_params.*|algorithm.sampling_params.*|algorithm.use_fixed_reset_state_ids|"
    "runner.max_prompt_length|runner.seq_length|actor.num_steps|actor.optim.warmup_style|rollout.unnorm_key|"
    "actor.model.noise_level|actor.model.model_name|env.*.policy_setup|env.*.init_params.num_envs"
)
"""The keys that RLinf's own workers for these jobs never read, unless another key refers to them."""


class Settings(Account):
    """An RLinf job's settings. One that could change the result, and that nothing has taken, is an error."""

    def __init__(self, file: Path, overrides: Sequence[str]) -> None:
        self.file, self.given = file, _composed(file, overrides)
        if not self.has("rollout.sampling_params.*"):  # RLinf then takes them from their earlier place.
            self.given = {key.replace("algorithm.sampling", "rollout.sampling"): own for key, own in self.given.items()}
        super().__init__(self.given)
        self._idle: dict[str, list[str]] = {}

    def require(self, key: str, *allowed: Any, instead: str = "") -> None:
        """Take a setting for which Triga has only these values."""
        if (value := self.take(key)) is not None and value not in allowed:
            raise UserError(f"{key}={value} cannot be carried over. {instead or f'Triga has only {allowed[0]}.'}")

    def dismiss(self, globs: str, reason: str) -> None:
        """Take the settings that match, as having no effect on this job, and list them under the reason."""
        for key in self.matching(globs):
            self._idle.setdefault(reason, []).append(key)
            self.take(key)

    def finish(self) -> tuple[list[str], list[str]]:
        """Return the notes on what differs, and lines that list the keys which do not change the result."""
        self.dismiss(_UNREAD, "RLinf does not read these")
        for subject, globs in _ABOUT_RLINFS_WORKERS.items():
            self.dismiss(globs, f"These are about {subject}")
        if unknown := [f"{key}={value}" for key, value in self.left.items() if value is not None]:
            raise UserError(
                f"these settings may change the result, and Triga has nothing for them: {', '.join(unknown)}\n"
                f"To go without one, remove it on the command line, as in '~{unknown[0].partition('=')[0]}'."
            )
        return self._notes, [f"{reason}: {' '.join(keys)}" for reason, keys in self._idle.items()]

    def has(self, globs: str) -> bool:
        return any(value is not None and matches(key, globs) for key, value in self.given.items())


def _composed(file: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Compose a config as RLinf's launch scripts do. They tell Hydra where its models and simulators are."""
    if not file.is_file():
        raise UserError(f"there is no file {file}.")
    if file.suffix != ".yaml":
        raise UserError(f"{file} is not one of RLinf's configs, which end in .yaml. Give the one that it names.")
    folder = file.absolute().parent
    variables = {"EMBODIED_PATH": os.environ.get("EMBODIED_PATH", str(folder.parent))}
    try:
        with (
            patch.dict(os.environ, variables),
            initialize_config_dir(str(folder), version_base=None),
            warnings.catch_warnings(action="ignore", category=UserWarning),  # about how RLinf lists its defaults
        ):
            tree = compose(file.stem, list(overrides))
        return _resolved(tree)
    except MissingConfigException as error:
        raise UserError(
            f"{file} builds on {error.missing_cfg_file}, which is not beside it. Set EMBODIED_PATH to RLinf's "
            "examples/embodiment folder."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UserError(f"Hydra cannot compose {file}: {' '.join(str(error).splitlines()[:2])}") from None


def _resolved(tree: DictConfig) -> dict[str, Any]:
    """Fill in the references between settings. One to the environment stays as it is written, as it may be secret."""
    for key, written in flatten(cast(dict, OmegaConf.to_container(tree))).items():
        if references.variables(written):
            OmegaConf.update(tree, key, literal(written))
    return flatten(cast(dict, OmegaConf.to_container(tree, resolve=True)))
