"""The installer's flags, `switch_env` and `link_assets`. The `release` suite really installs."""

import os
import shutil
import subprocess

import pytest

from common import ROOT
from triga_envs import assets


def install(*arguments, **options):
    command = ["bash", ROOT / "requirements/install.sh", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a target"),
        ("embodied --modle openvla", "--modle is not a target or an option"),
        ("embodied --model rt2", "takes openvla, openvla-oft, openpi"),
        ("embodied --env", "takes maniskill_libero, maniskill, libero, metaworld, behavior"),
        ("reason --engine=tgi", "takes vllm, sglang"),
        ("reason --env libero", "for the target embodied"),
        ("embodied --venv --dev", "takes a folder"),
    ],
)
def test_a_wrong_flag_lists_the_right_ones(arguments, message):
    result = install(*arguments.split())
    assert result.returncode == 2 and message in result.stderr and "--use-mirror" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (
            "embodied --env maniskill_libero",
            [".[embodied,verl]", "--fetch maniskill", "--fetch libero", "doctor maniskill libero"],
        ),
        ("agentic --device cuda --engine sglang", [".[agentic-sglang,megatron,verl]", ".venvs/sglang"]),
        ("reason --device cpu --use-mirror", ["--editable .[verl] ", "HF_ENDPOINT=https://hf-mirror.com"]),
        ("docs", ["mkdocs build"]),
    ],
)
def test_a_dry_run_prints_its_commands_and_makes_nothing(arguments, wanted, tmp_path):
    result = install(*arguments.split(), "--dry-run", "--venv", str(tmp_path / "venv"))
    assert result.returncode == 0 and all(part in result.stdout for part in wanted), result
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("driver", "arguments", "wanted"),
    [
        ("580.65.06", "embodied", "--torch-backend cu130"),
        ("535.183.01", "embodied", "--torch-backend cu126"),
        ("535.183.01", "reason --engine hf", "--torch-backend cu126"),
        ("580.65.06", "reason", "agentic-vllm"),
        ("535.183.01", "reason --driver 580", "agentic-vllm"),
        ("535.183.01", "reason", "error: NVIDIA's driver is 535.183.01, but vllm is built for CUDA 13"),
        ("570.86", "reason --engine sglang", "error: NVIDIA's driver is 570.86, but sglang is built for CUDA 13"),
        ("575.51", "embodied", "error: NVIDIA's driver is 575.51, but torch for Blackwell GPUs needs 580"),
        ("470.82", "embodied", "error: NVIDIA's driver is 470.82, and torch needs 525"),
    ],
)
def test_the_builds_fit_the_driver_or_nothing_is_downloaded(driver, arguments, wanted, tmp_path):
    capability = 12.0 if "Blackwell" in wanted else 9.0
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\ncase $1 in *compute_cap) echo {capability};; *) echo {driver};; esac\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = install(*arguments.split(), "--dry-run", "--venv", str(tmp_path / "venv"), env=env)
    assert wanted in result.stdout + result.stderr
    assert (result.returncode, bool(result.stdout)) == ((2, False) if wanted.startswith("error") else (0, True))


def test_a_folder_of_other_files_is_not_made_a_venv(tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "is not a venv" in install("reason", "--venv", str(tmp_path)).stderr


def test_switch_env_finds_a_venv_from_any_folder_and_lists_them(tmp_path):
    shutil.copy(ROOT / "switch_env", tmp_path)
    (tmp_path / ".venvs").mkdir()
    (tmp_path / ".venvs/openpi").symlink_to(ROOT / ".venv")
    script = f"source {tmp_path}/switch_env nope; echo $?; source {tmp_path}/switch_env openpi; command -v triga"
    result = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, cwd="/", env={"PATH": "/usr/bin:/bin"}
    )
    assert result.stdout.split() == ["2", str(ROOT / ".venv/bin/triga")] and "openpi" in result.stderr


def test_assets_are_linked_and_no_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for part in ("assets/libero", "assets/maniskill", "assets/sapien", "home/.maniskill/data", "home/.sapien"):
        (tmp_path / part).mkdir(parents=True)
    for _ in range(2):
        assert ["already holds files" in line for line in assets.link(tmp_path / "assets")] == [False, True, False]
    assert (tmp_path / "home/.cache/libero/assets").resolve() == tmp_path / "assets/libero"
    assert (tmp_path / "home/.maniskill/data").is_dir() and (tmp_path / "home/.sapien").is_symlink()
