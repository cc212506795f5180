"""From one of RLinf's configs to the text of a recipe that Triga takes."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from triga import converting
from triga.converting import Converted, Ours
from triga_embodied.rlinf import algorithms, keys, policies, simulators
from triga_embodied.rlinf.settings import Settings
from triga_envs import UserError

_ROLES = {"actor": "trainer", "rollout": "engine", "env": "env"}
_PLACEMENT = "cluster.component_placement."
_FILE_KEYS = ("policy.path", "teacher.path")
_NEEDED = ("actor.global_batch_size", "actor.optim.lr", "env.train.max_episode_steps", "actor.model.action_dim")
_COUNTS = (
    "actor.global_batch_size|actor.model.action_dim|actor.model.num_action_chunks|algorithm.group_size|"
    "algorithm.update_epoch|cluster.num_nodes|env.train.max_episode_steps|env.train.total_num_envs"
)
_OTHER_JOBS = {
    "reward.use_reward_model": "a reward model",
    "actor.enable_sft_co_train": "fine-tuning beside RL",
    "critic.use_critic_model": "a critic that is a model of its own",
    "runner.only_eval": "only an evaluation, which `triga eval RECIPE` makes",
}


def convert(file: str, overrides: Sequence[str]) -> Converted:
    rlinf = Settings(Path(file).expanduser(), overrides)
    ours = as_ours(rlinf)
    notes, idle = rlinf.finish()
    converted = converting.write("base", ours, [f"From RLinf's {rlinf.file.name}."], notes)
    converting.check(converted.text, {ours: theirs for theirs, ours in keys.RLINF.keys.items()}, _FILE_KEYS)
    left_out = "".join(f"#   {line}\n" for line in idle)
    return converted._replace(text=f"{converted.text}\n# Left out, with no effect on the result:\n{left_out}")


def as_ours(rlinf: Settings) -> Ours:
    if (kind := rlinf.take("runner.task_type")) != "embodied":
        raise UserError(f"{rlinf.file} has runner.task_type={kind}. Only RLinf's embodied jobs are converted.")
    for key, what in _OTHER_JOBS.items():
        rlinf.require(key, False, instead=f"It asks for {what}.")
    for key, value in rlinf.matching(_COUNTS).items():
        rlinf.left[key] = rlinf.given[key] = rlinf.take_count(key, value)
    ours = simulators.choose(rlinf) | policies.convert(rlinf) | rlinf.take_each(keys.ANY_JOB)
    if missing := [key for key in _NEEDED if rlinf.given.get(key) is None]:
        raise UserError(f"{rlinf.file} does not set {missing[0]}.")
    ours |= algorithms.convert(rlinf, ours)
    ours |= simulators.convert(rlinf, ours)
    return ours | _run(rlinf) | _placement(rlinf, ours["cluster.nodes"])


def _run(rlinf: Settings) -> Ours:
    limits = [rlinf.take_count("runner.max_epochs"), int(rlinf.take("runner.max_steps", -1))]
    trackers = rlinf.take("runner.logger.logger_backends", [])
    if others := [tracker for tracker in trackers if tracker not in ("tensorboard", "wandb")]:
        rlinf.note("runner.logger.logger_backends", others, "Triga has only TensorBoard and wandb", harmless=True)
    folder, name = rlinf.take("runner.logger.log_path", "runs"), rlinf.take("runner.logger.experiment_name")
    rlinf.note("runner.logger.log_path", f"{folder}/{name}", "set run.dir to choose a folder", harmless=True)
    rlinf.require("runner.weight_sync_interval", 1)
    rlinf.require("rollout.recompute_logprobs", False, True)
    if resumed := rlinf.take("runner.resume_dir"):
        rlinf.note("runner.resume_dir", resumed, "its weights start a new run, with a new optimiser, at step 0")
    return {
        "run.steps": min(limit for limit in limits if limit >= 0),
        "run.save_every": max(0, rlinf.take("runner.save_interval", -1)),
        "run.eval_every": max(0, rlinf.take("runner.val_check_interval", -1)),
        "run.keep_checkpoints": 1_000_000,
        "run.init_from": resumed or rlinf.take("runner.ckpt_path"),
        "log.tensorboard": "tensorboard" in trackers,
        "log.wandb": "wandb" in trackers,
        "trainer.cpu_offload": rlinf.take("actor.fsdp_config.cpu_offload", False) or None,
    } | ({} if "wandb" in trackers else {"log.project": None})


def _placement(rlinf: Settings, nodes: int) -> Ours:
    """RLinf writes `0-3` for four GPUs, `0-3:0-7` for eight workers on them, and `all`."""
    stages = rlinf.take("rollout.pipeline_stage_num", 1)
    ours: Ours = {"env.shards": stages if stages > 1 else None}
    last_gpus = []
    for components, where in rlinf.take_under(_PLACEMENT).items():
        found = re.fullmatch(r"all|(\d+)(?:-(\d+))?(?::0(?:-(\d+))?)?", str(where).replace(" ", ""))
        roles = [name.strip() for name in components.split(",")]
        if not found or not _ROLES.keys() >= set(roles):
            raise UserError(f"{_PLACEMENT}{components}={where} cannot be carried over. See the manual on placement.")
        if found[1]:
            workers = f":{int(found[3] or 0) + 1}" if ":" in found[0] else ""
            gpus = found[1] if found[2] in (None, found[1]) else f"{found[1]}-{found[2]}"
            ours |= {f"placement.{_ROLES[role]}": gpus + workers for role in roles}
        last_gpus.append(int(found[2] or found[1]) if found[1] else None)
    if last_gpus and None not in last_gpus:
        ours["cluster.gpus_per_node"] = math.ceil((max(gpu or 0 for gpu in last_gpus) + 1) / nodes)
    return ours
