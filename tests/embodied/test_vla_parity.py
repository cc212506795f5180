"""Each family against what its authors' code and RLinf's give for a tiny checkpoint, at the stated tolerances."""

import json
import shutil

import numpy as np
import pytest
import torch

from triga import UserError
from triga_embodied.heads import denoising
from triga_embodied.heads.bins import from_bins, to_bins
from triga_embodied.vla.robot import images
from vlas import L1, build, copy, tiny, words

AUTHORS = ["policy.resize=jpeg_lanczos", "policy.crop=0.9"]
RLINF = ["policy.resize=bicubic", "policy.crop=1", "policy.gripper=none", "policy.lora_rank=0"]
KEYS = torch.arange(2)


@pytest.fixture
def arrays(test_data):
    return lambda name: {key: torch.from_numpy(value) for key, value in np.load(test_data / f"vla/{name}.npz").items()}


@pytest.fixture
def cases(test_data):
    return lambda family: json.loads((test_data / f"vla/{family}/cases.json").read_text())


def close(actual, expected, tolerance):
    assert actual.numel() == expected.numel()
    assert float((actual.detach().double().flatten() - expected.double().flatten()).abs().max()) <= tolerance


def same_frames(actual, expected):
    assert actual.dtype == torch.uint8 and (actual != expected.view_as(actual)).double().mean() <= 1e-3
    close(actual, expected, 1)


def same_gradients(policy, loss, expected):
    loss.backward()
    names = [key.removeprefix("grad/") for key in expected if key.startswith("grad/")]
    assert len(names) >= 4
    for name in names:
        close(policy.get_parameter(name).grad, gradient := expected[f"grad/{name}"], 1e-3 * gradient.abs().max())


def observed(frames, cases, state=None):
    cameras = frames.unbind(1) if frames.dim() == 5 else [frames]
    obs = dict(zip(("image", "wrist_image"), cameras, strict=False), instruction=words(cases["instructions"]))
    return obs if state is None else obs | {"state": state}


def test_image_steps_and_action_bins(arrays):
    reference, rl, units, pi0 = map(arrays, ("openvla/reference", "openvla/rl", "openvla/units", "pi0/reference"))
    assert torch.equal(images.jpeg(reference["raw_images"].flip(1, 2)), reference["after_jpeg"])
    assert torch.equal(images.lanczos(reference["after_jpeg"]), reference["resized"])
    assert torch.equal(images.crop(reference["resized"], 0.9), reference["cropped"])
    same_frames(images.bicubic(rl["images"]), rl["resized"])
    same_frames(images.pillow(units["wide_image"][None]), units["wide_resized_pil"])
    same_frames(images.bicubic(units["wide_image"][None]), units["wide_resized_tensor"])
    same_frames(images.pad(pi0["wide_image"][None]), pi0["wide_resized"])
    assert torch.equal(to_bins(units["encode_values"].double(), 256) + 31744, units["encode_tokens"])
    close(from_bins(units["decode_tokens"] - 31744, 256), units["decode_values"], 1e-9)


@pytest.mark.parametrize("family, name", [("openvla", "reference"), ("openvla_oft", "discrete")])
def test_the_authors_greedy_tokens(family, name, test_data, arrays, cases):
    expected, settings = arrays(f"{family}/{name}"), [*tiny(test_data, family), *AUTHORS]
    settings += ["policy.stop_token=true"] * (family == "openvla_oft")
    policy, obs = build(f"libero_grpo_{family}", *settings), observed(expected["raw_images"], cases(family))
    decisions = policy.act(obs, KEYS, 0)
    assert torch.equal(decisions.inputs["frames"][:, 0], expected["cropped"])
    assert decisions.inputs["prompt"].tuples() == [tuple(expected[f"input_ids_{row}"].tolist()) for row in range(2)]
    assert torch.equal(decisions.inputs["bins"] + 31744, expected["tokens"].flatten(1))
    close(decisions.chunks, expected["libero_actions"], 1e-6)
    plain = build(f"libero_grpo_{family}", *settings, "policy.gripper=none")
    close(plain.act(obs, KEYS, 0).chunks, expected["actions"], 1e-6)

    inputs = decisions.inputs
    pixels = [(expected["cropped"] / 255 - mean) / std for mean, std in policy.pixel_statistics]
    close(torch.cat(pixels, -1).permute(0, 3, 1, 2), expected["pixel_values"], 1e-6)
    close(policy.encode_images(inputs["frames"]), expected["patch_features"], 1e-4)
    close(policy.embed_observations(policy.inputs_type(**inputs))[0], expected["projected"], 1e-4)
    close(hidden := policy.action_hidden_states(policy.inputs_type(**inputs)), expected["action_hidden"], 5e-4)
    logits, tolerance = policy.language_model.lm_head(hidden), 1e-3 if family == "openvla" else 2e-3
    close(logits[..., 31744:32000], expected["action_logits"], tolerance)
    close(logits.logsumexp(-1), expected["full_logsumexp"], 1e-3)
    imitated = expected["action_logits"].gather(2, inputs["bins"][..., None])[..., 0] - expected["full_logsumexp"]
    close(policy.score(inputs | {"key": KEYS}, 1.0, False)["logprob"].values, imitated, tolerance)


@pytest.mark.parametrize("family", ["openvla", "openvla_oft"])
def test_rlinfs_logprobs_values_and_gradients(family, test_data, arrays, cases, tmp_path):
    expected, path = arrays(f"{family}/rl"), copy(test_data, family, tmp_path / "model", "value_head.safetensors")
    policy = build(f"libero_ppo_{family}", f"policy.path={path}", *RLINF, upside_down=False)
    obs = observed(expected["images"], cases(family))
    greedy = policy.act(obs, KEYS, 0)
    same_frames(greedy.inputs["frames"], expected["resized"])
    unpadded = expected["input_ids"][expected["attention_mask"].bool()]
    assert torch.equal(greedy.inputs["prompt"].values, unpadded)
    assert torch.equal(greedy.inputs["bins"] + 31744, expected["greedy_tokens"].flatten(1))
    close(greedy.chunks, expected["greedy_actions"], 1e-6)
    close(policy.robot.commands(from_bins(expected["tokens"] - 31744, 256), obs), expected["actions"], 1e-6)

    inputs = greedy.inputs | {"frames": expected["resized"][:, None], "bins": expected["tokens"].flatten(1) - 31744}
    close(policy.embed_observations(policy.inputs_type(**inputs))[0], expected["projected"], 1e-4)
    close(hidden := policy.action_hidden_states(policy.inputs_type(**inputs)), expected["action_hidden"], 5e-4)
    logits = policy.language_model.lm_head(hidden, policy.action_ids)
    close(logits, expected["action_logits"], 1e-3 if family == "openvla" else 2e-3)
    scores = {name: column.values for name, column in policy.score(inputs, 1.6, True).items()}
    close(scores["logprob"], expected["logprobs"], 5e-4)
    close(scores["entropy"], expected["entropy"], 5e-4)
    close(scores["value"][::7], expected["values"], 5e-4)
    same_gradients(policy, scores["logprob"] @ expected["grad_weights"].flatten(), expected)


def test_a_separate_adapter_is_merged_only_if_named(test_data, arrays, cases, tmp_path):
    plain, adapted, base = arrays("openvla_oft/rl"), arrays("openvla_oft/lora"), tmp_path / "c++"
    shutil.copytree(test_data / "vla/openvla_oft/lora_adapter", copy(test_data, "openvla_oft", base) / "lora_adapter")
    allowed = "run.allow=[unused_weights]"
    for path, expected in ((base, plain), (f"{base}+{base}/lora_adapter", adapted), (f"{base}+{base}", adapted)):
        policy = build("libero_grpo_openvla_oft", f"policy.path={path}", *RLINF, allowed, upside_down=False)
        inputs = policy.observe(observed(plain["images"], cases("openvla_oft")))
        inputs |= {"frames": plain["resized"][:, None], "bins": plain["tokens"].flatten(1) - 31744}
        close(
            policy.language_model.lm_head(policy.action_hidden_states(policy.inputs_type(**inputs)), policy.action_ids),
            expected["action_logits"],
            2e-3,
        )
        close(policy.score(inputs, 1.6, False)["logprob"].values, expected["logprobs"], 5e-4)
    with pytest.raises(UserError, match="lora_adapter that is not merged"):
        build("libero_grpo_openvla_oft", f"policy.path={base}", *RLINF)


def test_the_l1_head_with_wrist_camera_and_state(test_data, arrays, cases):
    expected, settings = arrays("openvla_oft/l1"), [*tiny(test_data, "openvla_oft"), *AUTHORS, *L1]
    policy = build("libero_grpo_openvla_oft", *settings)
    obs = observed(expected["raw_images"], cases("openvla_oft"), expected["state"])
    inputs = policy.observe(obs)
    assert torch.equal(inputs["frames"], expected["cropped"])
    close(inputs["state"], expected["state_normalized"], 1e-6)
    for actual, name in zip(
        policy.embed_observations(policy.inputs_type(**inputs)), ("projected", "proprio_token"), strict=True
    ):
        close(actual, expected[name], 1e-4)
    close(policy.action_hidden_states(policy.inputs_type(**inputs)), expected["action_hidden"], 5e-4)
    close(policy.decide(policy.inputs_type(**inputs), KEYS, 0)[0], expected["normalized_actions"], 5e-4)
    close(policy.act(obs, KEYS, 0).chunks, expected["libero_actions"], 5e-4)
    plain = build("libero_grpo_openvla_oft", *settings, "policy.gripper=none")
    close(plain.act(obs, KEYS, 0).chunks, expected["actions"], 5e-4)


def whole_chunks(family, test_data, cases, *settings, path=None):
    chunk = f"env.chunk={cases(family)['action_horizon']}"
    return build(f"libero_ppo_{family}", *tiny(test_data, family, path), chunk, "policy.denoise_steps=10", *settings)


def outputs_of(module):
    seen = []
    module.register_forward_hook(lambda module, inputs, output: seen.append((inputs, output)))
    return seen


@pytest.mark.parametrize("family, name", [("pi0", "reference"), ("pi05", "reference"), ("pi05", "state_prompt")])
def test_openpis_actions(family, name, test_data, arrays, cases):
    expected = arrays(f"{family}/reference") | arrays(f"{family}/{name}")
    policy = whole_chunks(family, test_data, cases, *["policy.state_in_prompt=true"] * (name == "state_prompt"))
    policy.draw_noise = lambda keys, count: (expected["noise"][:, None], torch.zeros(2))
    obs = observed(expected["raw_images"], cases(family), expected["state"])
    prefixes, velocities = outputs_of(policy.prefix), outputs_of(policy.action_out_proj)
    decisions = policy.act(obs, KEYS, 0)
    assert len(prefixes) == 1
    same_frames(decisions.inputs["frames"], expected["resized"][:, :2].contiguous())
    assert torch.equal(decisions.inputs["prompt"].values, expected["token_ids"][expected["token_mask"]].long())
    if policy.settings.uses_state:
        close(policy.robot.state(obs), expected["state_normalized"][:, :8], 1e-6)
    close(torch.stack([output for _, output in velocities], 1), expected["velocities"], 5e-3)
    close(decisions.chunks, expected["actions"], 1e-3)
    close(policy.decide(policy.inputs_type(**decisions.inputs), KEYS, 0)[0], expected["normalized_actions"], 1e-3)


@pytest.mark.parametrize("family", ["pi0", "pi05"])
def test_openpis_layers_and_supervised_loss(family, test_data, arrays, cases):
    expected = arrays(f"{family}/reference")
    policy = whole_chunks(family, test_data, cases, "policy.freeze=nothing", "policy.value_from=prefix")
    prefix, expert = policy.prefix.model, policy.paligemma_with_expert.gemma_expert.model
    towers, projected, read = map(
        outputs_of, (prefix.vision_tower.vision_model, prefix.multi_modal_projector.linear, prefix.language_model)
    )
    suffixes, conditions = outputs_of(expert), outputs_of(expert.norm)
    inputs = policy.observe(observed(expected["raw_images"], cases(family), expected["state"]))
    context, _ = policy.run_prefix(policy.inputs_type(**inputs))
    close(towers[0][0][0].permute(0, 3, 1, 2), expected["pixel_values"][:, :2], 1e-6)
    close(projected[0][1], expected["projected"][:, :2], 1e-4)
    close(read[0][1][0][context.valid], expected["prefix_hidden"][expected["prefix_mask"]], 1e-4)

    hidden = policy.expert(inputs.get("state"), context, expected["probe_x"], expected["probe_t"])
    close(suffixes[0][0][0], expected["probe_suffix_embeddings"], 5e-4)
    close(suffixes[0][1][0], expected["probe_suffix_hidden"], 5e-4)
    close(policy.action_out_proj(hidden), expected["probe_velocity"], 5e-4)
    if family == "pi05":
        close(conditions[0][0][1], expected["probe_time_condition"], 5e-4)
    inputs |= {"actions": expected["sft_target"], "key": KEYS}
    field = policy.field(inputs.get("state"), context)
    errors, _ = denoising.matching_errors(field, expected["sft_target"], expected["noise"], expected["probe_t"])
    close(errors, expected["sft_loss"], 5e-3)
    policy.draw_noise = lambda keys, count: (
        expected["noise"][:, None],
        ((expected["probe_t"].double() - 1e-3) / 0.999) ** 1.5,
    )
    same_gradients(policy, -policy.score(inputs, 1.0, False)["logprob"].values.mean(), expected)


def test_training_times_follow_their_beta_distribution():
    times = denoising.training_time((torch.arange(10_000).double() + 0.5) / 10_000)
    assert float(times.mean()) == pytest.approx(0.001 + 0.999 * 1.5 / 2.5, abs=1e-4) and times.min() > 0.001


@pytest.mark.parametrize("case", ["flow_sde", "flow_sde_first", "flow_noise"])
@pytest.mark.parametrize("family", ["pi0", "pi05"])
def test_rlinfs_flow_logprobs_values_and_gradients(family, case, test_data, arrays, cases, tmp_path, monkeypatch):
    reference, expected, about = arrays(f"{family}/reference"), arrays(f"{family}/rl_{case}"), cases(family)["rl"][case]
    path = copy(test_data, family, tmp_path / "model", "rl_heads.safetensors")
    settings = [f"policy.noise={about['method']}", "policy.denoise_steps=4", "policy.freeze=nothing"]
    settings += ["policy.value_from=padded_prefix"] * (about["value_source"] == "prefix")
    policy, first = (
        build(f"libero_ppo_{family}", *tiny(test_data, family, path), *settings),
        about.get("stochastic_step"),
    )
    noise = torch.cat([expected["chain"][:, :1], expected["step_noise"]], 1)
    policy.draw_noise = lambda keys, count: (noise, torch.full((2,), ((first or 0) + 0.5) / 4))
    steps, step = [], denoising.Denoiser.step
    monkeypatch.setattr(denoising.Denoiser, "step", lambda *arguments: steps.append(step(*arguments)) or steps[-1])
    with torch.no_grad():
        decisions = policy.act(observed(reference["raw_images"], cases(family), reference["state"]), KEYS, 1.0)
    for index, (plain, mean, std, _) in enumerate(steps):
        noisy = first in (None, index)
        close(mean if noisy else plain, expected["step_mean"][:, index], 1e-3)
        close(std * noisy, expected["step_std"][:, index], 1e-4)
    close(decisions.inputs["chain"], chain := expected["chain"][:, first : None if first is None else first + 2], 1e-3)
    close(decisions.chunks, expected["actions"], 1e-3)
    close(decisions.tokens["logprob"], expected["rollout_logprobs"], 1e-3)
    close(decisions.tokens["value"][::35], expected["rollout_values"], 1e-4)

    scores = {name: c.values for name, c in policy.score(decisions.inputs | {"chain": chain}, 1.0, True).items()}
    close(scores["logprob"], expected["logprobs"], 1e-3)
    close(scores["value"][::35], expected["values"], 1e-4)
    close(scores["entropy"].view(2, -1).mean(1), expected["entropy"], 1e-4)
    same_gradients(policy, scores["logprob"] @ expected["grad_weights"].flatten(), expected)
