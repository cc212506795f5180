"""RLinf's `actor.model` as a policy of Triga's."""

import re

from triga.converting import Ours
from triga_embodied.rlinf.keys import MODEL, TRAIN
from triga_embodied.rlinf.settings import Settings
from triga_envs import UserError

OPENPI, _HEAD, _SAMPLING = MODEL + "openpi.", MODEL + "rl_head_config.", "rollout.sampling_params."

_OWNERS = {"RLinf-": "RLinf", "Openvla-oft-": "Haozhan72", "openvla-7b-rlvla": "gen-robot", "Cosmos-": "nvidia"}
"""Who publishes the models whose names begin so."""
_OPENPI_CONFIGS: dict[str, Ours] = {
    "pi0_libero": {"policy.delta_dims": 6},
    "pi05_libero": {"policy.horizon": 10},
    "pi0_maniskill": {"policy.state_dims": list(range(8))},
    "pi05_maniskill": {"policy.horizon": 10},
    "pi0_metaworld": {"policy.horizon": 5},
    "pi05_metaworld": {"policy.horizon": 5},
}
"""What RLinf's code says of each of these, beside its YAML."""
_PRECISIONS = {"bf16": "bfloat16", "bf16-mixed": "bfloat16", "fp16": "float16", "32": "float32", "fp32": "float32"}


def convert(rlinf: Settings) -> Ours:
    kind = rlinf.take(MODEL + "model_type")
    if str(kind) not in _FAMILIES:
        raise UserError(f"Triga lacks the model {kind}. Of RLinf's it has: {', '.join(_FAMILIES)}.")
    ours = _FAMILIES[kind](rlinf)
    precision = rlinf.take(MODEL + "precision", "None", among=[*_PRECISIONS, "None"])
    ours["trainer.precision"] = _PRECISIONS.get(str(precision))
    if not kind.startswith("openvla"):
        rlinf.dismiss(f"{_SAMPLING}*", "Only action tokens are sampled with these")
    rlinf.dismiss("rollout.*model.precision", "The engine has the trainer's precision")
    for key in rlinf.matching("rollout.model.*"):
        trainers = rlinf.given.get(key.replace("rollout.", "actor.", 1))
        rlinf.require(key, trainers, instead=f"The engine acts with the trainer's model, which has {trainers}.")
    implied = (
        "action_dim|obs_dim|add_value_head|add_q_head|trust_remote_code|policy_setup|use_proprio|is_lora|lora_rank"
    )
    rlinf.dismiss("|".join(MODEL + key for key in implied.split("|")), "These follow from other settings")
    return ours


def published(path: str) -> str:
    """Put a model's name on the hub in place of the `/path/to` that RLinf's examples have for it."""
    if not path.startswith("/path/to/"):
        return path
    if groot := re.search(r"GR00T-N1\.7-LIBERO/(\w+)", path):
        return f"nvidia/GR00T-N1.7-LIBERO:{groot[1]}"
    name = path.rstrip("/").rpartition("/")[2]
    return next((f"{owner}/{name}" for start, owner in _OWNERS.items() if name.startswith(start)), path)


def _weights(rlinf: Settings) -> Ours:
    path = rlinf.take(MODEL + "model_path")
    if not path:
        raise UserError(f"{MODEL}model_path is not set.")
    ours: Ours = {"policy.path": published(str(path))}
    adapter = rlinf.take(MODEL + "lora_path")
    if re.search(r"LIBERO-\d+-Base-Lora", str(path)) and not (adapter and rlinf.given.get(MODEL + "is_lora")):
        ours["run.allow"] = ["unused_weights"]
        reason = "as in RLinf, its adapter is left out. To merge that, write policy.path=NAME+NAME"
        rlinf.note(MODEL + "model_path", path, reason, harmless=True)
    if rlinf.take(MODEL + "is_lora", False):
        ours["policy.lora_rank"] = rlinf.take(MODEL + "lora_rank", 32)
        if adapter:
            ours["policy.path"] += f"+{published(str(adapter))}"
            rlinf.note(MODEL + "lora_path", adapter, "that adapter is merged, and a new one is trained on top")
    return ours


def _openvla(rlinf: Settings) -> Ours:
    simulator, top_k = rlinf.given.get(TRAIN + "env_type"), rlinf.take(_SAMPLING + "top_k", 0)
    either = rlinf.take(_SAMPLING + "temperature")
    ours = _weights(rlinf) | {
        "policy": "openvla",
        "policy.statistics_key": rlinf.take(MODEL + "unnorm_key"),
        "policy.resize": "bicubic",
        "policy.gripper": "libero" if simulator == "libero" else _bridge_gripper(rlinf),
        "policy.action_dims": [0, 1, 2, 6] if simulator == "metaworld" and _action_dims(rlinf) == 7 else None,
        "policy.cameras": rlinf.take(MODEL + "num_images_in_input", 1),
        "policy.top_k": top_k if top_k > 0 else None,
        "rollout.temperature": rlinf.take(_SAMPLING + "temperature_train", either or 1.0),
        "eval.temperature": max(0.0, rlinf.take(_SAMPLING + "temperature_eval", either or 0.0)),
    }
    rlinf.require(_SAMPLING + "do_sample", True)
    for key in ("top_p", "repetition_penalty"):
        rlinf.require(_SAMPLING + key, 1.0)
    for key, value in {"use_film": False, "use_proprio": False, "implement_version": "rlinf"}.items():
        rlinf.require(MODEL + key, value)
    rlinf.require(MODEL + "value_type", rlinf.given.get("algorithm.reward_type"), "action_level")
    sizes = "*hidden_size|*vocab_size|*.image_size|*add_*bias*|*proprio_dim|*model.max_prompt_length|*.max_new_tokens"
    rlinf.dismiss(sizes, "These follow from the checkpoint")
    rlinf.dismiss(MODEL + "center_crop", "RLinf does not read these")
    return ours


def _oft(rlinf: Settings) -> Ours:
    return _openvla(rlinf) | {"policy": "openvla_oft", "policy.stop_token": False}


def _openpi(rlinf: Settings) -> Ours:
    name = rlinf.take(OPENPI + "config_name", among=_OPENPI_CONFIGS)
    family = name.partition("_")[0]
    ours = _weights(rlinf) | _OPENPI_CONFIGS[name] | {"policy": family, "policy.gripper": _bridge_gripper(rlinf)}
    ours["policy.state_in_prompt"] = False if family == "pi05" else None
    ours["policy.horizon"] = rlinf.take(OPENPI + "action_horizon", ours.get("policy.horizon"))
    ours["policy.cameras"] = rlinf.take(OPENPI + "num_images_in_input", 2)
    ours["policy.denoise_steps"] = rlinf.take(OPENPI + "num_steps", 10)
    rlinf.require(OPENPI + "action_chunk", rlinf.given.get(MODEL + "num_action_chunks"))
    implied = f"{MODEL}num_steps|{OPENPI}action_env_dim|{OPENPI}add_value_head"
    rlinf.dismiss(implied, "These follow from other settings")
    if rlinf.given.get(OPENPI + "use_dsrl"):
        idle = "noise_*|train_expert_only|value_*|detach_critic_input"
        rlinf.dismiss("|".join(OPENPI + key for key in idle.split("|")), "The flow is frozen")
        return ours
    rlinf.dismiss(f"{OPENPI}*dsrl*", "These are for DSRL")
    ours["policy.freeze"] = None if rlinf.take(OPENPI + "train_expert_only", False) else "nothing"
    return ours | _noise(rlinf, OPENPI) | _flow_critic(rlinf)


def _flow_critic(rlinf: Settings) -> Ours:
    if rlinf.given.get("algorithm.adv_type") != "gae":
        rlinf.dismiss(f"{OPENPI}value_*|{OPENPI}detach_critic_input", "There is no critic")
        return {}
    rlinf.require(OPENPI + "value_vlm_mode", "mean_token")
    reads_prefix = rlinf.take(OPENPI + "value_after_vlm", False)
    if not rlinf.take(OPENPI + "detach_critic_input", False) and not reads_prefix:
        raise UserError(
            f"without {OPENPI}value_after_vlm, the critic would train the action expert. Triga's cannot. "
            f"Add ++{OPENPI}detach_critic_input=true."
        )
    return {"policy.value_from": "padded_prefix" if reads_prefix else "expert"}


def _noise(rlinf: Settings, section: str) -> Ours:
    method = rlinf.take(section + "noise_method", "flow_sde", among=("flow_sde", "flow_noise"))
    rlinf.require(section + "joint_logprob", method == "flow_noise")
    for key in ("noise_anneal", "ignore_last", "safe_get_logprob"):
        rlinf.require(section + key, False)
    rlinf.dismiss(section + "noise_params", "The noise does not anneal")
    level = rlinf.take(section + "noise_level", 0.5)
    if method == "flow_sde":
        return {"policy.noise_level": level}
    bounds = rlinf.take(section + "noise_logvar_range", [0.08, 0.16])
    return {"policy.noise": method, **dict(zip(("policy.min_std", "policy.max_std"), bounds, strict=False))}


def _groot(rlinf: Settings) -> Ours:
    rlinf.require(_HEAD + "noise_method", "flow_sde")
    ours = _weights(rlinf) | _noise(rlinf, _HEAD) | {"policy": "groot"}
    ours["policy.embodiment"] = rlinf.take(MODEL + "embodiment_tag")
    ours["policy.denoise_steps"] = rlinf.take(MODEL + "denoising_steps", 4)
    if backbone := rlinf.take(MODEL + "backbone_model_path"):
        ours["policy.tokenizer"] = published(str(backbone))
    rlinf.require(MODEL + "obs_converter_type", "libero")
    same = {"disable_dropout": True, "detach_critic_input": True, "chunk_critic_input": False, "use_vlm_value": False}
    for key, value in (same | {"value_vlm_mode": "mean_token"}).items():
        rlinf.require(_HEAD + key, value)
    rlinf.dismiss(f"{MODEL}num_steps|{_HEAD}add_value_head", "These follow from other settings")
    if scale := rlinf.take(_HEAD + "action_noise_scale", 0.1):
        rlinf.note(
            _HEAD + "action_noise_scale", scale, "RLinf adds this noise to the actions, unscored. Triga does not"
        )
    if width := rlinf.take(_HEAD + "padding_value"):
        rlinf.note(_HEAD + "padding_value", width, "RLinf's action head attends to that padding, and Triga's does not")
    return ours


def _mlp(rlinf: Settings) -> Ours:
    if rlinf.given.get(TRAIN + "env_type") == "libero":
        raise UserError(
            "Triga's LIBERO is observed through cameras, so mlp_policy cannot read it. See policy=smallvla."
        )
    rlinf.dismiss(f"{MODEL}model_path|{MODEL}hidden_dim", "RLinf does not read these")
    for key in ("runner.ckpt_path", "runner.resume_dir"):
        rlinf.require(key, None, instead="Triga's perceptron cannot take the weights of RLinf's.")
    rlinf.note(MODEL + "model_type", "mlp_policy", "Triga's has two hidden layers, not three, and normalises its input")
    return {"policy": "mlp", "policy.width": 256}


def _action_dims(rlinf: Settings) -> int:
    return rlinf.given.get(MODEL + "action_dim", 7)


def _bridge_gripper(rlinf: Settings) -> str | None:
    is_maniskill = rlinf.given.get(TRAIN + "env_type") == "maniskill"
    return "bridge" if is_maniskill and rlinf.given.get(MODEL + "policy_setup") == "widowx_bridge" else None


_FAMILIES = {"openvla": _openvla, "openvla_oft": _oft, "openpi": _openpi, "gr00t_n1d7": _groot, "mlp_policy": _mlp}
