"""Checkpoints that the real `lerobot` package wrote give its actions here, and exports give ours there."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import sentencepiece
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import lerobot_venv
import smolvlm
from common import ROOT, train
from triga import cli, pretrained
from triga.ragged import Ragged
from triga_embodied.heads.denoising import training_time
from triga_embodied.vla.checkpoints import checkpoint
from vlas import build, words

pytestmark = pytest.mark.lerobot

MAIN, WRIST = "observation.images.image", "observation.images.image2"
TOP, GRIPPER = "observation.images.top", "observation.images.gripper"
NUMBERED = [f"observation.images.camera{number}" for number in (1, 2, 3)]
TEXTS = ["pick up the black_bowl ", "open the top drawer of the cabinet\n", "turn on the stove and " * 30]
RELATIVE = {"use_relative_actions": True, "action_feature_names": [*"xyzabc", "gripper"]}
MIXED = {"normalization_mapping": {"VISUAL": "IDENTITY", "STATE": "QUANTILE10", "ACTION": "MIN_MAX"}}
CASES = {
    "smolvla": {},
    "pi0": {},
    "pi05": {},
    "smolvla, wrist first": {"cameras": [GRIPPER, TOP], "sent": (TOP, GRIPPER), "options": MIXED | {"num_steps": 3}},
    "smolvla, renamed": {
        "cameras": NUMBERED,
        "rename": {MAIN: NUMBERED[0], WRIST: NUMBERED[2]},
        "options": {"empty_cameras": 1, "prefix_length": 70, "pad_language_to": "max_length"},
    },
    "smolvla, self-attention": {
        "options": {"attention_mode": "self_attn", "num_vlm_layers": 0, "resize_imgs_with_padding": [32, 32]}
    },
    "pi0, relative": {"options": RELATIVE | {"chunk_size": 8, "empty_cameras": 1}},
    "pi05, relative": {"options": RELATIVE | MIXED | {"num_inference_steps": 4}},
}
CHUNK = 5
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
lerobot = partial(lerobot_venv.ask, "lerobot_oracle")


def write_gemma_tokenizer(folder):
    folder.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*smolvlm.WORDS, "Task: State: Action: 0 1 2 3 4 5 6 7 8 9 ; , -"]),
        model_prefix=folder / "tokenizer",
        **{"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "user_defined_symbols": ["\n"]},
        **{"add_dummy_prefix": False, "remove_extra_whitespaces": False, "normalization_rule_name": "identity"},
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"},
        minloglevel=2,
    )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GemmaTokenizer", "add_bos_token": true}')
    return folder


def draw(horizon):
    """Raw frames that are neither square nor smooth, a state, noise, and demonstrated actions."""
    torch.manual_seed(0)
    main, wrist = torch.randint(256, (2, len(TEXTS), 90, 131, 3), dtype=torch.uint8)
    obs = {"image": main, "wrist_image": wrist, "state": torch.rand(len(TEXTS), 8) - 0.5, "instruction": words(TEXTS)}
    noise, uniform = torch.randn(len(TEXTS), horizon, 32), torch.rand(len(TEXTS))
    return SimpleNamespace(obs=obs, noise=noise, uniform=uniform, actions=torch.randn(len(TEXTS), horizon, 7))


def horizon_of(folder):
    return json.loads((folder / "config.json").read_text())["chunk_size"]


def run_job(folder, sent=(MAIN, WRIST)):
    drawn = draw(horizon_of(folder))
    inputs = dict(zip(sent, (drawn.obs["image"].clone(), drawn.obs["wrist_image"].clone()), strict=True))
    inputs |= {"observation.state": drawn.obs["state"], "action": drawn.actions}
    save_file(inputs | {"noise": drawn.noise, "time": training_time(drawn.uniform)}, f"{folder}.inputs")
    return ["run", {"folder": folder, "inputs": f"{folder}.inputs", "texts": TEXTS, "outputs": f"{folder}.outputs"}]


def ours(family, folder, chunk):
    """A policy with no setting but its path, and the noise that LeRobot got."""
    policy = build(ROOT / "tests/support/flow.yaml", *choices(family, folder), f"env.chunk={chunk}", upside_down=False)
    drawn = draw(horizon_of(folder))
    policy.draw_noise = lambda keys, count: (drawn.noise[:, None, : policy.horizon], drawn.uniform)
    return policy, drawn


def choices(family, folder):
    return [f"policy={family}", f"policy.path={folder}"]


def our_actions(family, folder):
    policy, drawn = ours(family, folder, CHUNK)
    with torch.no_grad():
        return policy.act(drawn.obs, torch.arange(len(TEXTS)), 0.0).chunks


def their(what, folder):
    return load_file(f"{folder}.outputs")[what]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder of each case, beside what LeRobot gives for it."""
    root = tmp_path_factory.mktemp("lerobot")
    small = {"vlm_model_name": smolvlm.write_backbone(root / "smolvlm"), "num_vlm_layers": 4}
    small["resize_imgs_with_padding"] = [64, 64]
    tokenizer = write_gemma_tokenizer(root / "gemma")
    folders, jobs = {case: root / str(number) for number, case in enumerate(CASES)}, []
    for case, own in CASES.items():
        family = case.partition(",")[0]
        options = {"n_action_steps": CHUNK} | (small if family == "smolvla" else {}) | own.get("options", {})
        arguments = {"family": family, "folder": folders[case], "cameras": own.get("cameras", [MAIN, WRIST])}
        jobs.append(["write", arguments | {"options": options, "tokenizer": tokenizer, "rename": own.get("rename")}])
    lerobot(root, jobs)
    lerobot(root, [run_job(folders[case], own.get("sent", (MAIN, WRIST))) for case, own in CASES.items()])
    return folders


@pytest.fixture(scope="module")
def exported(written, tmp_path_factory):
    """Each case after a step of PPO, and a new SmolVLA with LoRA, beside what LeRobot gives for their exports."""
    root = tmp_path_factory.mktemp("exports")
    runs = {case: choices(case.partition(",")[0], folder) for case, folder in written.items()}
    new = choices("smolvla", written["smolvla"].with_name("smolvlm"))
    runs["smolvla, new"] = [*new, "policy.statistics=unit", "policy.vlm_layers=3", "policy.freeze=vision"]
    runs["smolvla, new"] += ["policy.lora_rank=2", "optim.epochs=2"]
    folders = {case: root / str(number) for number, case in enumerate(runs)}
    for case, settings in runs.items():
        train(run := folders[case].with_suffix(".run"), ROOT / "tests/support/flow.yaml", *settings)
        assert cli.main(["export", str(run), "--to", str(folders[case]), "--dtype", "float32"]) == 0
    lerobot(root, [run_job(folders[case], CASES.get(case, {}).get("sent", (MAIN, WRIST))) for case in runs])
    return folders


@pytest.mark.parametrize("case", CASES)
def test_our_actions_are_lerobots(case, written):
    actions, expected = our_actions(case.partition(",")[0], written[case]), their("actions", written[case])
    print(f"{case}: actions differ by {(actions - expected).abs().max():.1e}")
    torch.testing.assert_close(actions, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_our_fine_tuning_loss_is_lerobots(case, written):
    policy, drawn = ours(case.partition(",")[0], written[case], horizon_of(written[case]))
    with torch.no_grad():
        logprobs: Ragged = policy.score(policy.encode(drawn.obs, drawn.actions).inputs, 1.0, False)["logprob"]
    losses = -logprobs.values.view(len(TEXTS), -1).mean(1)
    torch.testing.assert_close(losses, their("losses", written[case]), atol=0, rtol=1e-5)


@pytest.mark.parametrize("case", [*CASES, "smolvla, new"])
def test_after_rl_lerobot_loads_the_export_and_gives_our_actions(case, written, exported):
    actions, expected = our_actions(case.partition(",")[0], exported[case]), their("actions", exported[case])
    print(f"{case}: actions differ by {(actions - expected).abs().max():.1e}")
    torch.testing.assert_close(actions, expected, atol=1e-4, rtol=0)
    if case in written:
        assert (expected - their("actions", written[case])).abs().max() > 1e-2


def test_at_full_size_the_tensors_have_lerobots_names_and_shapes(tmp_path, monkeypatch):
    snapshot_download("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", allow_patterns=["*.json", "*.txt"])
    folders = {family: tmp_path / family for family in ("smolvla", "pi0", "pi05")}
    tokenizer = write_gemma_tokenizer(tmp_path / "gemma")
    arguments = {"cameras": [MAIN, WRIST], "tokenizer": tokenizer}
    lerobot(
        tmp_path, [["outline", {"family": name, "folder": folder, **arguments}] for name, folder in folders.items()]
    )

    def index(file):
        return [(name, torch.empty(shape, device="meta")) for name, shape in json.loads(file.read_text()).items()]

    monkeypatch.setattr(checkpoint, "_index", index)
    for family, folder in folders.items():
        policy = build(ROOT / "tests/support/flow.yaml", *choices(family, folder), device="meta")
        (names,) = policy.weight_files(policy.layout, tmp_path).values()
        shapes = {theirs: list(policy.layout[name].shape) for theirs, name in names.items()}
        assert shapes == json.loads((folder / "model.safetensors").read_text())
        parameters = sum(tensor.numel() for tensor in policy.layout.values())
        assert parameters == pytest.approx({"smolvla": 450e6, "pi0": 3.5e9, "pi05": 3.6e9}[family], rel=0.02)


def test_lerobot_gives_our_actions_on_the_real_smolvlm2(tmp_path):
    backbone = pretrained.fetch("policy.path", SMOLVLM2, ["*.json", "*.txt", "*.safetensors"])
    settings = [*choices("smolvla", backbone), "policy.statistics=unit", "policy.image_size=128"]
    train(tmp_path / "run", ROOT / "tests/support/flow.yaml", *settings)
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export"), "--dtype", "float32"]) == 0
    lerobot(tmp_path, [run_job(tmp_path / "export")])
    actions, expected = our_actions("smolvla", tmp_path / "export"), their("actions", tmp_path / "export")
    print(f"actions differ by {(actions - expected).abs().max():.1e}")
    torch.testing.assert_close(actions, expected, atol=1e-3, rtol=0)
