"""Whole runs on a stand-in for a GPU mix no devices, and read nothing inside what a CUDA graph would capture."""

import pytest
import torch

import vlas
from common import same, train, weights, write_model
from cpu_as_cuda import CpuAsCuda
from triga_reasoning.model import head

ON_ONE_GPU = ["placement=single", "trainer.max_logprob_gap=9", "run.steps=2", "run.keep_checkpoints=9"]


def faults_of(folder, monkeypatch, recipe, *settings, captures=True):
    with CpuAsCuda(monkeypatch) as gpu:
        train(folder / "run", recipe, *ON_ONE_GPU, "run.save_every=1", *settings)
    assert not same(weights(folder / "run", 1), weights(folder / "run", 2))
    assert bool(gpu.replays) == captures
    assert bool(gpu.training_captures) == (captures and "trainer.precision=float32" not in settings)  # experts wait
    return list(gpu.faults)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", ["algorithm=ppo", "algorithm.entropy_coef=0.1", "eval.top_p=0.9", "eval.temperature=1"]),
        ("qwen3", ["policy.lora_rank=2", "algorithm.kl_coef=0.1", "run.max_lag=1"]),
        ("deepseek_v3", ["trainer.precision=float32"]),
    ],
)
def test_a_language_model(architecture, settings, text, tmp_path, monkeypatch):
    model = write_model(tmp_path / "model", architecture, dtype=torch.bfloat16)
    assert faults_of(tmp_path, monkeypatch, text, f"policy.path={model}", *settings) == []


@pytest.mark.parametrize("family", vlas.FAMILIES)
def test_a_published_vla(family, vla, tmp_path, monkeypatch):
    settings = ["env.steps=1", "rollout.group_size=2", "optim.epochs=2", "policy.cameras=1"]
    assert faults_of(tmp_path, monkeypatch, vla(family), *settings) == []


@pytest.mark.parametrize("settings", [["warmup.episodes=2"], ["policy.head=flow"], ["policy.head=tokens"]])
def test_a_small_policy(settings, robot, tmp_path, monkeypatch):
    assert faults_of(tmp_path, monkeypatch, robot, *settings, captures=False) == []


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (lambda masses: masses * torch.ones(masses.shape), "mixes devices in mul"),
        (lambda masses: masses / masses.sum().item(), "a captured function reads the GPU in item"),
        (lambda masses: masses.cpu().to(masses.device), "a captured function copies between"),
    ],
)
def test_a_planted_fault_is_found(mistake, fault, text, tmp_path, monkeypatch):
    locate = head._locate
    monkeypatch.setattr(head, "_locate", lambda masses, shares: locate(mistake(masses), shares))
    assert any(found.startswith(fault) for found in faults_of(tmp_path, monkeypatch, text))
