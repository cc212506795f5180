"""GR00T gives the real `lerobot` package's actions and loss from raw frames, and its exports give ours there."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import lerobot_venv
import tiny_groot
from common import ROOT, train
from triga import cli
from triga_embodied.heads.denoising import training_time
from triga_embodied.vla.checkpoints import checkpoint
from vlas import build, words

pytestmark = pytest.mark.lerobot

RECIPE = ROOT / "tests/support/flow.yaml"
CAMERAS = ["observation.images.image", "observation.images.wrist_image"]
TEXTS = ["Pick up the black_bowl, please!", "open the top drawer of the cabinet", "go"]
WITHOUT_OPENCV = {"use_albumentations": False, "letter_box_transform": True, "crop_fraction": None}
NVIDIAS = {
    "LIBERO": {},
    "another robot": {"embodiment": "new_embodiment", "use_percentiles": False, "formalize_language": False},
    "torchvision's resize": WITHOUT_OPENCV,
}
LEROBOTS = {"saved by LeRobot": "libero_sim", "saved by LeRobot for a new robot": "new_embodiment"}
EXPORTS = {
    "after PPO": ("LIBERO", []),
    "after LoRA": ("another robot", ["policy.freeze=nothing", "policy.lora_rank=2", "optim.epochs=2"]),
    "from LeRobot's layout": ("saved by LeRobot for a new robot", []),
}
HORIZON = 16
ask = partial(lerobot_venv.ask, "groot_oracle")


def draw():
    """Raw frames that are neither square nor smooth, a state, noise, and demonstrated actions."""
    torch.manual_seed(0)
    main, wrist = torch.randint(256, (2, len(TEXTS), 90, 131, 3), dtype=torch.uint8)
    obs = {"image": main, "wrist_image": wrist, "state": torch.rand(len(TEXTS), 8) - 0.5, "instruction": words(TEXTS)}
    actions = torch.randn(len(TEXTS), HORIZON, 7) / 2
    actions[..., -1] = actions[..., -1].sign()
    return SimpleNamespace(obs=obs, noise=torch.randn(len(TEXTS), 40, 132), uniform=torch.rand(3), actions=actions)


def run_job(folder, backbone, embodiment):
    drawn = draw()
    if embodiment == "libero_sim":  # NVIDIA's data set has 1 for an open gripper and 0 for a closed one.
        drawn.actions[..., -1] = (1 - drawn.actions[..., -1]) / 2
    inputs = dict(zip(CAMERAS, (drawn.obs["image"].clone(), drawn.obs["wrist_image"].clone()), strict=True))
    inputs |= {"observation.state": drawn.obs["state"], "action": drawn.actions, "noise": drawn.noise}
    save_file(inputs | {"time": 1 - training_time(drawn.uniform)}, f"{folder}.inputs")
    files = {"folder": folder, "inputs": f"{folder}.inputs", "outputs": f"{folder}.outputs"}
    return ["run", files | {"texts": TEXTS, "backbone": backbone, "cameras": CAMERAS, "embodiment": embodiment}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The folder of each case, beside what LeRobot gives for it."""
    root = tmp_path_factory.mktemp("groot")
    backbone = tiny_groot.write_backbone(root / "qwen")
    ask(root, [["write", {"folder": root / "weights", "network": tiny_groot.network(backbone)}]])
    config = json.loads((root / "weights/config.json").read_text())
    folders = {case: root / str(number) for number, case in enumerate([*NVIDIAS, *LEROBOTS, *EXPORTS])}
    for case, options in NVIDIAS.items():
        tiny_groot.write_files(shutil.copytree(root / "weights", folders[case]), config, **options)

    source = {"folder": folders["LIBERO"], "backbone": backbone, "cameras": CAMERAS}
    ask(
        root, [["save_as_lerobot", source | {"to": folders[case], "embodiment": tag}] for case, tag in LEROBOTS.items()]
    )
    embodiments = LEROBOTS | {case: options.get("embodiment", "libero_sim") for case, options in NVIDIAS.items()}
    for case, (start, settings) in EXPORTS.items():
        train(
            run := folders[case].with_suffix(".run"), RECIPE, "policy=groot", f"policy.path={folders[start]}", *settings
        )
        assert cli.main(["export", str(run), "--to", str(folders[case]), "--dtype", "float32"]) == 0
        embodiments[case] = embodiments[start]
    ask(root, [run_job(folder, backbone, embodiments[case]) for case, folder in folders.items()])
    return folders


@pytest.mark.parametrize("case", [*NVIDIAS, *LEROBOTS, *EXPORTS])
@torch.no_grad()
def test_our_actions_and_our_fine_tuning_loss_are_lerobots(case, folders):
    settings = ["policy=groot", f"policy.path={folders[case]}", f"env.chunk={HORIZON}"]
    policy, drawn = build(RECIPE, *settings, upside_down=False), draw()
    policy.draw_noise = lambda keys, count: (drawn.noise[:, None], drawn.uniform)
    actions = policy.act(drawn.obs, torch.arange(len(TEXTS)), 0.0).chunks
    logprobs = policy.score(policy.encode(drawn.obs, drawn.actions).inputs, 1.0, False)["logprob"]
    losses, theirs = -logprobs.values.view(len(TEXTS), -1).mean(1), load_file(f"{folders[case]}.outputs")

    gaps = (actions - theirs["actions"]).abs().max(), (losses - theirs["losses"]).abs().max()
    print(f"{case}: actions differ by {gaps[0]:.1e}, and losses by {gaps[1]:.1e}")
    assert max(gaps) < 1e-4 and actions[..., :6].std((0, 1)).min() > 0.05
    if case in EXPORTS:
        assert (actions - load_file(f"{folders[EXPORTS[case][0]]}.outputs")["actions"]).abs().max() > 1e-2


def test_at_full_size_the_tensors_have_the_published_names_and_shapes(tmp_path, monkeypatch):
    ask(tmp_path, [["outline", {"folder": (folder := tmp_path / "groot")}]])
    tiny_groot.write_files(folder, json.loads((folder / "config.json").read_text()))
    published = json.loads((folder / "model.safetensors").read_text())
    hollow = [(name, torch.empty(shape, device="meta")) for name, shape in published.items()]
    monkeypatch.setattr(checkpoint, "_index", lambda file: hollow)

    backbone = tiny_groot.write_backbone(tmp_path / "qwen", full_size=True)
    policy = build(RECIPE, "policy=groot", f"policy.path={folder}", f"policy.tokenizer={backbone}", device="meta")
    shards = policy.weight_files(policy.layout, tmp_path).values()
    shapes = {theirs: list(policy.as_stored(ours, None)[0]) for shard in shards for theirs, ours in shard.items()}
    assert shapes == published
    print(f"{sum(tensor.numel() for tensor in policy.layout.values()):,} parameters for one embodiment")
