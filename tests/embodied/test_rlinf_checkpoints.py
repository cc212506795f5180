"""RLinf's `global_step_N` folders, laid out as its saving code does, in `run.init_from` and `triga eval`."""

import json

import pytest
import torch
from safetensors.torch import load_file

from common import train, weights
from triga import UserError, cli
from vlas import build, tiny

FROZEN_AT_FIRST = ["optim.lr=0", "optim.value_lr=0", "run.save_every=1"]


def save(folder, tensors):
    (file := folder / "global_step_40/actor/model_state_dict/full_weights.pt").parent.mkdir(parents=True)
    torch.save(tensors, file)
    return folder / "global_step_40"


def trained(vla, random_vlas, family, *settings):
    """The tiny checkpoint's tensors, each a little changed, and a value head under RLinf's names."""
    torch.manual_seed(0)
    stored = load_file(random_vlas / f"vla/{family}/checkpoint/model.safetensors")
    critic = build(vla(family), *settings).value_head.state_dict()
    prefix = "action_head.value_head." if family == "groot" else "value_head."
    tensors = stored | {prefix + name: tensor for name, tensor in critic.items()}
    return {name: tensor.float() + 0.01 * torch.randn(tensor.shape) for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("family", "ours", "theirs"),
    [
        ("pi05", "action_out_proj.weight", "action_out_proj.weight"),
        ("openvla_oft", "projector.fc1.weight", "projector.fc1.weight"),
        ("groot", "head.model.proj_out_2.weight", "action_head.model.proj_out_2.weight"),
    ],
)
def test_a_run_starts_from_the_weights_and_the_critic(family, ours, theirs, vla, random_vlas, tmp_path):
    tensors = trained(vla, random_vlas, family)
    start = [vla(family), f"run.init_from={save(tmp_path, tensors)}", *FROZEN_AT_FIRST]
    train(tmp_path / "run", *start)
    train(tmp_path / "run", *start, "run.steps=2")
    held, critic = weights(tmp_path / "run", 2), next(name for name in tensors if "value_head.mlp.0.weight" in name)
    assert torch.equal(held[ours], tensors[theirs]) and torch.equal(held["value_head.mlp.0.weight"], tensors[critic])
    assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "export")]) == 0
    if family == "pi05":
        assert json.loads((tmp_path / "export/triga.json").read_text())["policy"]["value_from"] == "padded_prefix"


def test_lora_is_merged_and_the_checkpoint_is_evaluated(vla, random_vlas, tmp_path, capsys):
    tensors, layer = trained(vla, random_vlas, "openvla"), "projector.fc1"
    weight = tensors.pop(f"{layer}.weight")
    down, up = torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2)
    tensors |= {f"{layer}.base_layer.weight": weight, f"{layer}.base_layer.bias": tensors.pop(f"{layer}.bias")}
    tensors |= {f"{layer}.lora_A.default.weight": down, f"{layer}.lora_B.default.weight": up}
    folder = save(tmp_path, {f"base_model.model.{name}": tensor for name, tensor in tensors.items()})
    (base,) = tiny(random_vlas, "openvla")
    torch.testing.assert_close(build(vla("openvla"), f"{base}+{folder}").projector.fc1.weight, weight + up @ down)

    returns = []
    for number, start in enumerate([[], [f"run.init_from={folder / 'actor'}"]]):
        assert cli.main(["eval", str(vla("openvla")), "eval.episodes=2", f"run.dir={tmp_path}/{number}", *start]) == 0
        returns.append(json.loads(capsys.readouterr().out.splitlines()[-1])["means"]["return"])
    assert returns[0] != returns[1]


def test_each_wrong_use_says_what_to_do(vla, robot, random_vlas, tmp_path, capsys):
    folder = save(tmp_path, trained(vla, random_vlas, "pi0"))
    assert cli.main(["eval", str(folder)]) == 2 and f"RECIPE run.init_from={folder}" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"policy\.path=BASE\+"):
        build(vla("pi0"), f"policy.path={folder}")
    with pytest.raises(UserError, match="policy=mlp does not share"):
        train(tmp_path / "mlp", robot, f"run.init_from={folder}")
    with pytest.raises(UserError, match="Use a recipe for policy=pi0"):
        train(tmp_path / "other", vla("openvla"), f"run.init_from={folder}")
    (tmp_path / "sharded/actor/dcp_checkpoint").mkdir(parents=True)
    with pytest.raises(UserError, match="convert_dcp_to_pt"):
        train(tmp_path / "dcp", vla("pi0"), f"run.init_from={tmp_path / 'sharded'}")
