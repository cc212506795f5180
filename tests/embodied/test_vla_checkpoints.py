"""Published checkpoints load at full size, and faulty ones are refused by name."""

import http.server
import itertools
import json
import math
import re
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from triga import UserError, builders, cli
from triga.config import recipes
from triga_embodied.vla.openvla.prompts import LlamaPrompts
from triga_embodied.vla.pi0 import prompts
from vlas import L1, LIBERO, WITH_STORED_CHECKPOINTS, build, copy, observations, tiny

UNUSED = r"featurizer\.(blocks\.(23|26)\.|norm|attn_pool)|expert\.lm_head|language_model\.(norm|layers\.17\.)"


def hollow_file(path, shapes):
    """A safetensors file of zeros, which takes no room on the disk."""
    bounds = list(itertools.accumulate((2 * math.prod(shape) for shape in shapes.values()), initial=0))
    entries = zip(shapes.items(), itertools.pairwise(bounds), strict=True)
    header = json.dumps({name: {"dtype": "BF16", "shape": shape, "data_offsets": at} for (name, shape), at in entries})
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(8 + len(header) + bounds[-1])


@pytest.fixture
def full_size(test_data, tmp_path):
    def make(family):
        folder, about = copy(test_data, family, tmp_path / family), test_data / f"vla/{family}/full_size"
        for file in [*folder.glob("model*"), *folder.glob("*.pt")]:
            file.unlink()
        shutil.copyfile(about / "config.json", folder / "config.json")
        shapes = json.loads((about / "keys.json").read_text())
        names = list(shapes)
        for number in range(8):  # one mapping of 15 GB is more than a small machine allows
            hollow_file(folder / f"model-{number}.safetensors", {name: shapes[name] for name in names[number::8]})
        return folder, shapes

    return make


@pytest.mark.long
@pytest.mark.parametrize("family", WITH_STORED_CHECKPOINTS)
def test_the_full_size_network_has_exactly_the_published_tensors(family, test_data, full_size):
    folder, shapes = full_size(family)
    recipe, settings = f"libero_grpo_{family}", tiny(test_data, family, folder)
    policy = build(recipe, *settings, device="meta")
    assert {name: list(tensor.shape) for name, tensor in policy.layout.items()} == shapes
    held = dict(policy.named_parameters())
    assert all(tensor.is_meta for tensor in held.values()) and held.keys() <= shapes.keys()
    assert all(re.search(UNUSED, name) for name in shapes.keys() - held.keys())

    for rank, freeze in itertools.product((0, 32), ("nothing", "vision", "backbone" if "pi" in family else "vision")):
        chosen = [*settings, f"policy.lora_rank={rank}", f"policy.freeze={freeze}"]
        policy, config = build(recipe, *chosen, device="meta"), recipes.load(recipe, chosen)
        size, parameters = builders.policy(config).footprint(), list(policy.parameters())
        assert size.trainable == pytest.approx(sum(p.numel() for p in parameters if p.requires_grad), rel=0.06)
        assert size.frozen == pytest.approx(sum(p.numel() for p in parameters if not p.requires_grad), rel=0.06)
        assert size.replicated == pytest.approx(
            sum(p.numel() for m in policy.frozen_modules() for p in m.parameters()), rel=0.06
        )


def test_ofts_heads_at_full_size(test_data, full_size):
    folder, _ = full_size("openvla_oft")
    policy = build("libero_grpo_openvla_oft", f"policy.path={folder}", *L1, "warmup.episodes=1", device="meta")
    for module in ("action_head", "proprio_projector"):
        expected = json.loads((test_data / f"vla/openvla_oft/full_size/{module}_keys.json").read_text())
        assert {f"module.{n}": list(t.shape) for n, t in getattr(policy, module).state_dict().items()} == expected


def test_real_configs_and_statistics_load(test_data, full_size):
    real, (folder, shapes) = test_data / "checkpoint_metadata", full_size("openvla_oft")
    index = json.loads((real / "openvla_oft_libero10/model.safetensors.index.json").read_text())
    for name in ("config.json", "dataset_statistics.json", "preprocessor_config.json"):
        shutil.copyfile(real / "openvla_oft_libero10" / name, folder / name)
    settings = ["libero_grpo_openvla_oft", f"policy.path={folder}"]
    figures = json.loads((folder / "dataset_statistics.json").read_text())["libero_10_no_noops"]["action"]
    for key in ("libero_10", "libero_10_no_noops", "null"):
        policy = build(*settings, f"policy.statistics_key={key}", device="meta")
        assert policy.layout.keys() == index["weight_map"].keys() == shapes.keys()
        commands = policy.robot.commands(torch.ones(1, 8, 7), {})[0, 0]
        assert commands.tolist() == pytest.approx([*figures["q99"][:6], -1], abs=1e-6)
    with pytest.raises(UserError, match=r"libero_spatial is not in .* It has: .*bridge_orig.*libero_10_no_noops"):
        build(*settings, device="meta")

    (folder / "dataset_statistics.json").unlink()
    with pytest.raises(UserError, match=r"several statistics, so set policy.statistics_key. It has: austin.*viola"):
        build(*settings, "policy.statistics_key=null", device="meta")
    shutil.copyfile(real / "openvla_7b_derived/config.json", folder / "config.json")
    assert build("maniskill_ppo_openvla", f"policy.path={folder}", device="meta").robot.key == "bridge_orig"


@pytest.mark.parametrize("family, place", [("pi0", "assets/owner/robot"), ("pi05", "owner/robot")])
def test_openpis_real_statistics_load_from_either_place(family, place, test_data, tmp_path):
    folder, real = copy(test_data, family, tmp_path / "m"), test_data / f"checkpoint_metadata/openpi/{family}_libero"
    shutil.rmtree(folder / "assets")
    (folder / place).mkdir(parents=True)
    file = shutil.copyfile(f"{real}_norm_stats.json", folder / place / "norm_stats.json")
    figures, state = json.loads(file.read_text())["norm_stats"]["actions"], torch.arange(8.0)[None]
    robot = build(f"libero_grpo_{family}", *tiny(test_data, family, folder)).robot
    shifted = torch.tensor(figures["mean"]) + torch.tensor(figures["std"]) + torch.tensor([0, 1, 2, 3, 4, 5, 0])
    expected = shifted.tolist() if family == "pi0" else figures["q99"]
    assert robot.commands(torch.ones(1, 5, 32), {"state": state})[0, 4].tolist() == pytest.approx(expected, abs=1e-5)
    assert robot.key == "owner/robot"


def edit_tensors(file, change):
    tensors = load_file(file)
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)


class Runs:
    def __init__(self, witness):
        self.witness = witness

    def __reduce__(self):
        return self.witness.touch, ()


SHARD, HEAD = "model-00001-of-00003.safetensors", "action_head--150000_checkpoint.pt"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
FAULTS = {
    r"1 missing, such as projector.fc1.bias": lambda f: edit_tensors(f / SHARD, lambda t: t.pop("projector.fc1.bias")),
    r"1 unexpected, such as extra": lambda f: save_file({"extra": torch.ones(1)}, f / "more.safetensors"),
    r"both hold .* Remove the stale": lambda f: shutil.copyfile(f / SHARD, f / "old.safetensors"),
    r"Quantised": lambda f: save_file({"x": torch.ones(1, dtype=torch.int8)}, f / "q.safetensors"),
    r"00001-of-00003.safetensors cannot be read": lambda f: (f / SHARD).unlink(),
    r"damaged or cut short": lambda f: (f / SHARD).write_bytes((f / SHARD).read_bytes()[:-9]),
    r"safetensors is a Git LFS pointer.*git lfs pull": lambda f: (f / SHARD).write_text(POINTER),
    r"checkpoint.pt is a Git LFS pointer": lambda f: (f / HEAD).write_text(POINTER),
    r"tokenizer.json is a Git LFS pointer": lambda f: (f / "tokenizer.json").write_text(POINTER),
    r"config.json is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    r"uses FiLM": lambda f: (f / "vision_backbone--1_checkpoint.pt").touch(),
    r"uses a diffusion head": lambda f: (f / "noisy_action_projector--1_checkpoint.pt").touch(),
    r"has a diffusion head": lambda f: torch.save({"module.noise_predictor.w": torch.ones(1)}, f / HEAD),
    r"Keep one": lambda f: shutil.copyfile(f / HEAD, f / "action_head--1_checkpoint.pt"),
    r"Nothing in it was run": lambda f: torch.save({"w": Runs(f / "ran")}, f / HEAD),
    r"policy.head=l1, but .* has no action_head": lambda f: (f / HEAD).unlink(),
    r"holds no .safetensors": lambda f: [file.unlink() for file in f.glob("model*")],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_refused_by_name(message, test_data, tmp_path):
    folder = copy(test_data, "openvla_oft", tmp_path / "model")
    FAULTS[message](folder)
    with pytest.raises(UserError, match=message):
        build("libero_grpo_openvla_oft", f"policy.path={folder}", *L1)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    "family, settings, message",
    [
        ("pi05", "policy.path=DATA/pi0/checkpoint", "not a checkpoint of policy=pi05. Use a recipe for policy=pi0."),
        ("pi0", "policy.path=DATA/openvla/checkpoint", "policy=openvla or openvla_oft"),
        ("openvla", "policy.path=DATA/openvla_oft/lora_adapter", r"only an adapter. Write policy.path=BASE\+"),
        ("pi0", "policy.path=DATA/pi0/checkpoint+DATA/openvla_oft/lora_adapter", "fits no tensor"),
        ("pi0", "policy.path=gs://openpi-assets/checkpoints/pi0_base", "convert_jax_model_to_pytorch.py"),
        ("pi0", "policy.tokenizer=DATA/openvla/checkpoint", "32000 pieces"),
        ("pi0", "policy.statistics_key=../x", "is not a name"),
        ("pi0", "policy.cameras=3", "needs `right_wrist_image`.*policy.cameras=2"),
        ("pi05", "env.chunk=11", "more than the 10 actions"),
        ("pi0", "policy.state_dims=[0,8]", "past the 8 numbers"),
        ("pi0", "policy.statistics=fit", "needs env=demonstrations"),
        ("openvla", "env.chunk=2", "one action at a time"),
        ("openvla", "policy.action_dims=[0,1,2,6]", "names 4 dimensions. task takes 7"),
        ("openvla_oft", "policy.proprio=true policy.state_dims=[0,1]", "for 8 numbers of state, but task has 2"),
    ],
)
def test_settings_that_do_not_fit_are_refused(family, settings, message, test_data):
    settings = settings.replace("DATA", str(test_data / "vla")).split()
    with pytest.raises(UserError, match=message):
        build(f"libero_grpo_{family}", *tiny(test_data, family), *settings)


def test_a_padded_prefix_refuses_more_cameras_than_it_has_slots_for(test_data):
    cameras = ["image", "wrist_image", "right_wrist_image", "side_image"]
    settings = ["policy.value_from=padded_prefix", f"policy.camera_keys=[{','.join(cameras)}]"]
    shapes = LIBERO | dict.fromkeys(cameras, LIBERO["image"])
    with pytest.raises(UserError, match="room for 3 cameras, and 4 are read"):
        build("libero_ppo_pi05", *tiny(test_data, "pi05"), *settings, shapes=shapes)


def test_an_orbax_checkpoint_is_refused_with_the_command_that_converts_it(tmp_path, capsys):
    (tmp_path / "params").mkdir()
    (tmp_path / "params/_METADATA").touch()
    for path in (tmp_path, tmp_path / "params"):
        assert cli.main(["train", "libero_ppo_pi05", f"policy.path={path}"]) == 2
        assert f"convert_jax_model_to_pytorch.py --checkpoint_dir {tmp_path} " in capsys.readouterr().err


def test_the_embeddings_load_under_their_other_name(test_data, tmp_path):
    folder, stem = copy(test_data, "pi0", tmp_path / "model"), "paligemma_with_expert.paligemma"
    other = f"{stem}.model.language_model.embed_tokens.weight"
    edit_tensors(folder / "model.safetensors", lambda t: t.update({other: t.pop(f"{stem}.lm_head.weight")}))
    renamed, plain = (build("libero_grpo_pi0", *tiny(test_data, "pi0", path)) for path in (folder, None))
    assert torch.equal(renamed.prefix.lm_head.weight, plain.prefix.lm_head.weight)


def test_a_value_head_loads_under_rlinfs_earlier_names(test_data, tmp_path):
    folder, head = (
        copy(test_data, "openvla", tmp_path / "m"),
        load_file(test_data / "vla/openvla/value_head.safetensors"),
    )
    renamed = {re.sub(r"mlp\.(\d)", lambda at: f"head_l{int(at[1]) // 2 + 1}", name): t for name, t in head.items()}
    save_file(renamed, folder / "critic.safetensors")
    loaded = build("libero_ppo_openvla", f"policy.path={folder}").state_dict()
    assert "value_head.head_l3.weight" in renamed and all(torch.equal(loaded[name], head[name]) for name in head)


def test_the_tokenizer_is_found_where_openpi_keeps_it_or_fetched_to_there(test_data, tmp_path, monkeypatch):
    asked = []

    class Bucket(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=test_data / "vla/pi0")

        def log_request(self, code, size=None):
            asked.append(code)

    def ids():
        policy = build("libero_grpo_pi0", *tiny(test_data, "pi0")[:1])
        return policy.observe(observations(["open the drawer"]))["prompt"].tuples()

    monkeypatch.setenv("OPENPI_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(prompts, "_PUBLISHED", f"http://127.0.0.1:{server.server_port}/absent")
        with pytest.raises(UserError, match=r"big_vision/paligemma_tokenizer.model.*Set policy.tokenizer"):
            ids()
        monkeypatch.setattr(prompts, "_PUBLISHED", f"http://127.0.0.1:{server.server_port}/tokenizer.model")
        assert ids() == ids() and asked == [404, 200]
        server.shutdown()
    assert [path.name for path in (tmp_path / "big_vision").iterdir()] == ["paligemma_tokenizer.model"]


def test_llamas_tokenizer_is_the_same_from_either_file(test_data, tmp_path):
    folder = copy(test_data, "openvla", tmp_path / "model")
    fast = LlamaPrompts(folder)
    (folder / "tokenizer.json").unlink()
    assert LlamaPrompts(folder)("Open the top drawer") == fast("open the top drawer")
    assert 2 not in fast("stop </s> now")
