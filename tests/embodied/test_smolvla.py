"""SmolVLA, and what is read from a LeRobot checkpoint. test_lerobot.py holds both to the real LeRobot."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import smolvlm
from common import same, train, weights
from triga import UserError, cli, load_policy
from triga.config import recipes
from triga.device import Compute
from triga.workers import roles
from triga_embodied.vla.nn.vision import pixel_shuffle
from vlas import LIBERO, build, libero, observations

RECIPE = "libero_grpo_smolvla"
TEXTS = ["open the top drawer", "pick up the black bowl and place it on the plate"]
NUMBERED = ["camera1", "camera2", "camera3"]
PREPROCESSOR = "policy_preprocessor.json"


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(smolvlm.folders()[1], tmp_path / "checkpoint")


def edit(file, change):
    contents = json.loads(file.read_text())
    change(contents)
    file.write_text(json.dumps(contents))


def name_cameras(checkpoint, *names):
    cameras = {f"observation.images.{name}": {"type": "VISUAL", "shape": [3, 64, 64]} for name in names}
    state = {"observation.state": {"type": "STATE", "shape": [8]}}
    edit(checkpoint / "config.json", lambda config: config.update(input_features=cameras | state))


@torch.no_grad()
def actions(policy, obs=None):
    return policy.act(obs or observations(TEXTS), torch.arange(2), 0.0).chunks


def test_a_plain_backbone_is_trained_exported_and_served_without_it(vla, tmp_path):
    backbone = shutil.copytree(smolvlm.folders()[0], tmp_path / "backbone")
    new = [f"policy.path={backbone}", "policy.statistics=unit", "policy.vlm_layers=2", "optim.epochs=2"]
    lines = train(tmp_path / "run", vla("smolvla"), *new, "run.steps=2", "run.save_every=1")
    first, second = (weights(tmp_path / "run", step) for step in (1, 2))
    assert all(line["logprob_gap"] < 1e-4 for line in lines) and not any(name.startswith("vlm.") for name in first)
    assert not torch.equal(first["state_proj.weight"], second["state_proj.weight"])
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0

    request = {key: column[0].numpy() for key, column in observations(TEXTS).items() if key != "instruction"}
    expected = load_policy(tmp_path / "run").infer(request | {"instruction": TEXTS[0]})["actions"]
    shutil.rmtree(backbone)
    assert load_policy(tmp_path / "export").infer(request | {"instruction": TEXTS[0]})["actions"] == pytest.approx(
        expected
    )


def test_an_export_that_lacks_a_camera_advises_no_setting_that_it_would_override(vla, tmp_path):
    train(tmp_path / "run", vla("smolvla"), "run.steps=1")
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0
    one_camera = {key: shape for key, shape in LIBERO.items() if key != "wrist_image"}
    with pytest.raises(UserError, match=r"needs `wrist_image`.* reads image, wrist_image, unless \S+=config\.$"):
        build(RECIPE, f"policy.path={tmp_path / 'export'}", shapes=one_camera)


@pytest.mark.slow
def test_dsrl_steers_it(vla, tmp_path):
    steps = ["algorithm=dsrl", "rollout.group_size=1", "rollout.groups=2", "optim.minibatch_decisions=4"]
    train(tmp_path, vla("smolvla"), *steps, "run.steps=2", "run.save_every=1")
    first, second = (weights(tmp_path, step) for step in (1, 2))
    assert all(name.startswith("actor.") for name in first) and not same(first, second)


def test_a_cached_prefix_gives_the_same_scores_and_gradients(checkpoint):
    policy = build(RECIPE, f"policy.path={checkpoint}")
    with torch.no_grad():
        inputs = policy.act(observations(TEXTS), torch.arange(2), 1.0).inputs
        cached = inputs | policy.frozen_features(inputs)
    scores = [policy.score(each, 1.0, False)["logprob"].values for each in (inputs, cached)]
    gradients = [torch.autograd.grad(score.sum(), policy.state_proj.weight)[0] for score in scores]
    torch.testing.assert_close(*scores)
    torch.testing.assert_close(*gradients)
    assert gradients[0].abs().max() > 0


def test_the_pixel_shuffle_joins_squares():
    tokens = pixel_shuffle(torch.arange(16).view(1, 16, 1), rows=4, factor=2)
    assert tokens.tolist() == [[[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]]


@pytest.mark.parametrize(
    ("names", "settings", "read", "empty"),
    [
        (["wrist", "top"], [], ("wrist_image", "image"), None),
        (["front"], [], ("image",), None),
        (["wrist"], [], ("wrist_image",), None),
        (NUMBERED, [], ("image", "wrist_image"), "camera3"),
        (["gripper", "side"], ["policy.cameras=1"], ("image",), "gripper"),
        (["up", "side"], ["policy.camera_keys=[wrist_image,image]"], ("wrist_image", "image"), None),
    ],
)
def test_cameras_are_matched_by_their_names(names, settings, read, empty, checkpoint, caplog):
    name_cameras(checkpoint, *names)
    assert build(RECIPE, f"policy.path={checkpoint}", *settings).robot.cameras == read
    assert re.findall(r"can also read observation.images.(\w+)", caplog.text) == ([empty] if empty else [])


@pytest.mark.parametrize(("names", "renamed"), [(["image", "wrist"], {1: "hand"}), (NUMBERED, {0: "top", 2: "hand"})])
def test_renamed_cameras_are_matched_by_their_data_sets_names(names, renamed, checkpoint, caplog):
    name_cameras(checkpoint, *names)
    renames = {f"observation.images.{old}": f"observation.images.{names[place]}" for place, old in renamed.items()}
    edit(checkpoint / PREPROCESSOR, lambda pipeline: pipeline["steps"][0]["config"].update(rename_map=renames))
    assert build(RECIPE, f"policy.path={checkpoint}").robot.cameras == ("image", "wrist_image") and not caplog.text


@pytest.mark.parametrize(("keys", "exported"), [("image", ["image"]), ("wrist_image,image", ["image2", "image"])])
def test_a_base_models_numbered_cameras_are_exported_as_those_that_were_read(keys, exported, checkpoint, tmp_path):
    name_cameras(checkpoint, *NUMBERED)
    build(RECIPE, f"policy.path={checkpoint}", f"policy.camera_keys=[{keys}]").write_files(tmp_path)
    features = json.loads((tmp_path / "config.json").read_text())["input_features"]
    assert [name.rpartition(".")[2] for name in features] == [*exported, "state"]


def test_an_adapter_that_lerobot_trained_brings_its_own_statistics(checkpoint, tmp_path):
    adapter = shutil.copytree(checkpoint, tmp_path / "adapter", ignore=shutil.ignore_patterns("model.safetensors"))
    layer = "base_model.model.model.state_proj"
    matrices = {f"{layer}.lora_A.weight": torch.ones(2, 32), f"{layer}.lora_B.weight": torch.zeros(32, 2)}
    save_file(matrices, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text("{}")
    (file,) = adapter.glob("policy_post*.safetensors")
    save_file(load_file(file) | {"action.mean": torch.full((7,), 100.0)}, file)
    base, adapted = (actions(build(RECIPE, f"policy.path={path}")) for path in (checkpoint, f"{checkpoint}+{adapter}"))
    torch.testing.assert_close(adapted, base + 100)


def test_lerobot_0_5s_name_for_relative_actions_is_read(checkpoint):
    with_step(registry_name="delta_actions_processor", config={"enabled": True})(checkpoint)
    assert build(RECIPE, f"policy.path={checkpoint}").settings.delta_dims == 7


def test_with_new_statistics_the_horizon_and_the_normalisation_may_be_chosen(checkpoint):
    chosen = [f"policy.path={checkpoint}", "policy.horizon=60", "policy.normalize=extremes"]
    settings = build(RECIPE, *chosen, "policy.statistics=unit").settings
    assert (settings.horizon, settings.normalize) == (60, "extremes")
    with pytest.raises(UserError, match=r"brings its own policy\.horizon=50"):
        build(RECIPE, *chosen)


def test_cameras_of_two_sizes_are_within_rounding_of_exact(checkpoint):
    policy, obs = build(RECIPE, f"policy.path={checkpoint}"), observations(TEXTS)
    smaller = obs | {"wrist_image": obs["wrist_image"][:, ::2, ::2]}  # Its blocks of colour survive halving.
    torch.testing.assert_close(actions(policy, smaller), actions(policy, obs), atol=0.02, rtol=0)


def test_the_checkpoints_denoising_steps_hold_unless_others_are_set(checkpoint):
    edit(checkpoint / "config.json", lambda config: config.update(num_steps=7))
    for given, used in {10: 7, 3: 3}.items():
        assert (
            build(RECIPE, f"policy.path={checkpoint}", f"policy.denoise_steps={given}").settings.denoise_steps == used
        )


def configured(**values):
    return lambda folder: edit(folder / "config.json", lambda config: config.update(values))


def without_statistics(folder):
    edit(folder / PREPROCESSOR, lambda pipeline: pipeline["steps"][-1].pop("state_file"))


def with_step(**step):
    return lambda folder: edit(folder / PREPROCESSOR, lambda pipeline: pipeline["steps"].append(step))


def without_backbone(folder):
    shutil.rmtree(folder / "backbone")
    configured(vlm_model_name="/no/such/folder")(folder)


def nested(folder):
    shutil.move(shutil.move(folder, folder.with_name("moved")), folder / "pretrained_model")


RELATIVE = {"enabled": True, "exclude_joints": ["grip"], "action_names": ["x", "grip", "y", "z", "a", "b", "c"]}
FAULTS = {
    "LeRobot's act, which Triga does not have": configured(type="act"),
    "Use a recipe for policy=pi05": configured(type="pi05"),
    "adapt_to_pi_aloha=True": configured(adapt_to_pi_aloha=True),
    "fewer layers than its backbone": configured(num_expert_layers=2),
    "must be a square": configured(resize_imgs_with_padding=[64, 32]),
    "'action' is missing": configured(output_features={}),
    "no mean and std for observation.state.*policy.statistics": without_statistics,
    "the processor step my.Step": with_step(**{"class": "my.Step"}),
    r"all dimensions but \[1\]": with_step(registry_name="relative_actions_processor", config=RELATIVE),
    "migrate_policy_normalization": lambda folder: (folder / PREPROCESSOR).unlink(),
    "are damaged": lambda folder: next(folder.glob("policy_post*.safetensors")).write_bytes(b"cut short"),
    "set policy.tokenizer": without_backbone,
    "Set policy.path=.*pretrained_model": nested,
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_cannot_give_lerobots_actions_is_refused_by_name(message, checkpoint):
    FAULTS[message](checkpoint)
    with pytest.raises(UserError, match=message):
        build(RECIPE, f"policy.path={checkpoint}")


def test_statistics_of_another_robot_are_refused(checkpoint):
    config = recipes.load(RECIPE, [f"policy.path={checkpoint}"])
    for other in ({"action_shape": (4,)}, {"shapes": LIBERO | {"state": (4,)}}):
        with pytest.raises(UserError, match=r"are for [78] numbers of .* has 4"):
            roles.build_policy(config, replace(libero(5), **other), Compute.detect("float32", gpu=False))
