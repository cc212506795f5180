"""`triga plan` says whether a run fits, and `triga train` refuses one that is far over."""

import re

import pytest

from triga import cli, pretrained
from triga_envs import machine

ONE_CARD = ["cluster.nodes=1", "cluster.gpus_per_node=1", "cluster.gpu_gb=24", "cluster.host_gb=64"]


def verdict(capsys, *arguments):
    assert cli.main(["plan", *arguments]) == 0
    return capsys.readouterr().out.rpartition("\n\n")[2]


@pytest.mark.parametrize(
    ("recipe", "limits", "remedy"),
    [
        ("libero_grpo_openvla_oft", ONE_CARD, "policy.lora_rank=32.*The result changes with policy.lora_rank"),
        ("libero_ppo_openvla", ONE_CARD, "only speed"),
        ("libero_ppo_groot", ONE_CARD, "with trainer.cpu_offload=true. "),
        ("libero_ppo_pi0", ["cluster.gpus_per_node=8", "cluster.host_gb=220"], "with trainer.frozen_cache_gb=0. "),
    ],
)
def test_the_change_that_it_names_fits_and_no_part_of_it_does(recipe, limits, remedy, capsys):
    said = verdict(capsys, recipe, *limits)
    assert "does not fit" in said.splitlines()[-1] and re.search(remedy, said)
    changes = re.search(r"would with (.*?)\. T", said)[1].split()
    assert "It fits" in verdict(capsys, recipe, *limits, *changes).splitlines()[-1]
    for left_out in changes:
        assert "does not fit" in verdict(capsys, recipe, *limits, *(each for each in changes if each != left_out))


def test_it_says_when_nothing_helps_and_when_it_cannot_tell(capsys):
    assert "No setting would" in verdict(capsys, "libero_ppo_openvla", *ONE_CARD, "cluster.gpu_gb=8")
    said = verdict(capsys, "libero_ppo_pi0", "cluster.nodes=2", "cluster.gpus_per_node=8")
    assert re.search("only if there is that much. To check, set .*cluster.host_gb", said)


def test_train_refuses_a_plan_that_is_far_over_before_it_downloads(monkeypatch, tmp_path, capsys):
    fetched = []
    monkeypatch.setattr(pretrained, "fetch", lambda *arguments, **_: fetched.append(arguments))
    monkeypatch.setattr(machine, "host_bytes", lambda: 16 * 10**9)
    assert cli.main(["train", "libero_grpo_openvla_oft", "cluster.gpus_per_node=0", f"run.dir={tmp_path / 'run'}"]) == 2
    assert re.search("(?s)does not fit.*too_large", capsys.readouterr().err)
    assert not fetched and not (tmp_path / "run").exists()
