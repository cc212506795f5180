"""RLinf's `env.train` and `env.eval` as a simulator of Triga's, and its evaluation."""

import re
from pathlib import Path

from triga.converting import Ours
from triga_embodied.rlinf.keys import EVAL, MODEL, TRAIN
from triga_embodied.rlinf.settings import Settings
from triga_envs import UserError

_METAWORLD_SETS = {"metaworld_50": "MT50", "metaworld_45_ind": "ML45_train", "metaworld_45_ood": "ML45_test"}
_CONTROL_MODES = {
    "panda-qpos": "pd_joint_delta_pos",
    "panda-ee-dpos": "pd_ee_delta_pos",
    "panda-ee-target-dpos": "pd_ee_target_delta_pose",
    "widowx_bridge": "arm_pd_ee_target_delta_pose_align2_gripper_pd_joint_pos",
}
"""RLinf replaces a config's `control_mode` by the one for its `policy_setup`."""
_RLINFS_TASKS = r"PutOnPlateInScene25|PutCarrotOnPlateInScene-v2|PickCube3View"


def choose(rlinf: Settings) -> Ours:
    if (kind := str(rlinf.take(TRAIN + "env_type"))) not in _SIMULATORS:
        raise UserError(f"Triga lacks the simulator {kind}. Of RLinf's it has: {', '.join(_SIMULATORS)}.")
    return {"env": kind}


def convert(rlinf: Settings, ours: Ours) -> Ours:
    """Return the settings of the simulator that has been chosen, given the policy's and the algorithm's."""
    kind = ours["env"]
    rlinf.require(EVAL + "env_type", kind)
    if kind == "libero":
        rlinf.require(TRAIN + "is_eval", False)
        if not rlinf.take(EVAL + "is_eval", True):
            rlinf.note(EVAL + "is_eval", False, "an evaluation takes the benchmark's starts in order")
    rlinf.dismiss("env.*.is_eval", "These follow from other settings")
    training = _SIMULATORS[kind](rlinf, TRAIN, ours)
    if not rlinf.has(EVAL + "*"):
        return training
    evaluation = _SIMULATORS[kind](rlinf, EVAL, ours)
    if any(evaluation.get(key) != training.get(key) for key in ("env.id", "env.kwargs.obj_set")):
        differing = {key: value for key, value in evaluation.items() if value != training.get(key)}
        training |= {f"eval.sets.rlinf.{key}": value for key, value in differing.items()}
    else:
        for key in evaluation.keys() - {"env.reward", "env.step_penalty"}:
            if evaluation[key] != training.get(key):
                rlinf.note(EVAL + "*", evaluation[key], f"evaluations have training's {key}={training.get(key)}")
    return training | _evaluation(rlinf)


def _evaluation(rlinf: Settings) -> Ours:
    steps = rlinf.take_count(EVAL + "max_episode_steps")
    rounds = rlinf.take(EVAL + "rollout_epoch", 1) * max(
        1, rlinf.take(EVAL + "max_steps_per_rollout_epoch", 1) // steps
    )
    idle = "auto_reset|ignore_terminations|group_size"
    rlinf.dismiss("|".join(EVAL + key for key in idle.split("|")), "An evaluation counts success at any step")
    return {"env.max_steps": steps, "eval.episodes": rlinf.take(EVAL + "total_num_envs", 1) * rounds}


def _sparse_reward(rlinf: Settings, section: str, ours: Ours) -> Ours:
    """Success pays 1 here. Group advantages are the same at any scale."""
    if section == EVAL:
        rlinf.dismiss(f"{EVAL}reward_coef|{EVAL}use_rel_reward|{EVAL}use_step_penalty", "An evaluation counts success")
        return {}
    scale, is_change = rlinf.take(section + "reward_coef", 1.0), rlinf.take(section + "use_rel_reward", False)
    if scale != 1 and ours["algorithm"] != "grpo":
        raise UserError(f"{section}reward_coef={scale} cannot be carried over. Success pays 1 here.")
    has_penalty = rlinf.take(section + "use_step_penalty", False)
    if ours["env.early_end"] == "never" and ours["algorithm"] != "dagger":
        rlinf.note(section + "ignore_terminations", True, "LIBERO pays only for the first step of success here")
    if has_penalty and is_change:
        raise UserError(f"{section}use_step_penalty=True cannot be carried over together with use_rel_reward.")
    return {"env.step_penalty": 1 / (ours["env.chunk"] if ours["algorithm"] == "dsrl" else 1)} if has_penalty else {}


def _side(rlinf: Settings, section: str) -> int:
    side = rlinf.take(section + "init_params.camera_heights", 256)
    rlinf.require(section + "init_params.camera_widths", side, instead="Frames are square here.")
    return side


def _libero(rlinf: Settings, section: str, ours: Ours) -> Ours:
    has_tokens = ours["policy"].startswith("openvla")
    rlinf.require(section + "reset_gripper_open", not has_tokens, instead="eval.protocol=rlinf has it by the policy.")
    suite, only_start = rlinf.take(section + "task_suite_name"), rlinf.take(section + "specific_reset_id")
    if only_start not in (None, 0):
        raise UserError(f"{section}specific_reset_id={only_start} cannot be carried over. Triga has only 0.")
    return _sparse_reward(rlinf, section, ours) | {
        "env.id": suite if only_start is None else f"{suite}/0",
        "env.starts": "benchmark" if only_start is None else "first",
        "env.image_size": _side(rlinf, section),
        "env.wrist_camera": ours.get("policy.cameras", 2) > 1,
        "eval.protocol": "rlinf",
    }


def _metaworld(rlinf: Settings, section: str, ours: Ours) -> Ours:
    tasks = _METAWORLD_SETS[rlinf.take(section + "task_suite_name", among=_METAWORLD_SETS)]
    frames = {"env.pixels": True, "env.image_size": _side(rlinf, section), "env.effects": True}
    own = {"env.id": tasks, "env.sparse": True, "eval.protocol": "rlinf"}
    instructions = _instructions(rlinf, "rlinf/envs/metaworld/metaworld_config.json")
    return _sparse_reward(rlinf, section, ours) | frames | own | instructions


def _maniskill(rlinf: Settings, section: str, ours: Ours) -> Ours:
    params, has_cameras = section + "init_params.", ours["policy"] != "mlp"
    task, mode = rlinf.take(params + "id"), rlinf.take(section + "reward_mode", "default", among=("default", "raw"))
    if section == TRAIN:
        rlinf.require(section + "use_rel_reward", mode == "default")
        rlinf.require(params + "obs_mode", *(("rgb+segmentation", "rgb") if has_cameras else ("state",)))
    setup = rlinf.given.get(MODEL + "policy_setup")
    if setup not in _CONTROL_MODES:
        raise UserError(f"{MODEL}policy_setup={setup} has no counterpart. These have: {', '.join(_CONTROL_MODES)}.")
    rlinf.require(section + "wrap_obs_mode", "default" if has_cameras else "simple")
    implied = (
        "init_params.control_mode|init_params.obs_mode|init_params.max_episode_steps|use_full_state|use_rel_reward"
    )
    rlinf.dismiss("|".join(section + key for key in implied.split("|")), "These follow from other settings")
    rlinf.dismiss(f"{params}sim_backend|{params}num_envs|{params}*render*", "Triga chooses these for ManiSkill")
    shader = rlinf.take(params + "sensor_configs.shader_pack")
    if not has_cameras:
        rlinf.dismiss(f"{params}sensor_configs.*|{section}use_3rd_view_as_extra", "The policy has no camera")
    if section == TRAIN and ours["env.chunk"] > 1 and ours["env.early_end"] != "never":
        rlinf.note(
            MODEL + "num_action_chunks", ours["env.chunk"], "success ends an episode at once, not after its chunk"
        )
    kwargs = rlinf.take_under(params) | {"control_mode": _CONTROL_MODES[setup]}
    return {f"env.kwargs.{key}": value for key, value in kwargs.items()} | {
        "env.id": task,
        "env.plugin": _plugin(rlinf, str(task)),
        "env.pixels": has_cameras,
        "env.shader": shader if has_cameras else None,
        "env.reward": "grasp" if mode == "default" else None,
    }


def _plugin(rlinf: Settings, task: str) -> str | None:
    """Find the file in RLinf's checkout that registers one of its own tasks."""
    folder = _in_checkout(rlinf, "rlinf/envs/maniskill/tasks")
    for file in sorted(folder.rglob("*.py")) if folder else ():
        if re.search(rf'register_env\(\s*"{re.escape(task)}"', file.read_text("utf-8")):
            return str(file)
    if re.match(_RLINFS_TASKS, task):
        raise UserError(f"{task} is one of RLinf's own tasks. Convert a config that lies in a checkout of RLinf.")
    return None


def _behavior(rlinf: Settings, section: str, ours: Ours) -> Ours:
    omni = section + "omni_config."
    for key, value in {"base_config_name": "r1pro_behavior", "use_eval_utils_cfg": False}.items():
        rlinf.require(section + key, value)
    rlinf.dismiss(section + "use_rel_reward", "RLinf does not read these")
    own = {
        "env.id": rlinf.take(omni + "task.activity_name"),
        "env.image_size": rlinf.take(omni + "camera.head_resolution", [720])[0],
        "env.wrist_image_size": rlinf.take(omni + "camera.wrist_resolution", [480])[0],
    }
    if others := rlinf.take_under(omni):
        rlinf.note(
            omni + "*", f"({len(others)} keys)", "the scene, the robot and the rates are the 2025 challenge's here"
        )
    return own | _instructions(rlinf, "rlinf/envs/behavior/behavior_task.jsonl")


def _instructions(rlinf: Settings, name: str) -> Ours:
    if file := _in_checkout(rlinf, name):
        return {"env.instructions": str(file)}
    return {"env.instructions_hint": f"{name} in a clone of github.com/RLinf/RLinf"}


def _in_checkout(rlinf: Settings, name: str) -> Path | None:
    return next((folder / name for folder in rlinf.file.absolute().parents if (folder / name).exists()), None)


_SIMULATORS = {"libero": _libero, "maniskill": _maniskill, "metaworld": _metaworld, "behavior": _behavior}
