"""Machines whose drivers are missing, and choosing the right device where they are not."""

import os
import subprocess
import sys

import pytest

from common import metrics, triga
from driving import apart
from triga import UserError

HIDDEN = os.environ | {"VK_ICD_FILENAMES": "/nowhere.json", "__EGL_VENDOR_LIBRARY_FILENAMES": "/nowhere.json"}
ONE = ["smoke=true", "env.processes=1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ([], "-m triga_envs.vulkan"),
        (["env=libero", "env.id=goal"], "apt install libegl1"),
        (["env=metaworld", "env.id=reach"], "apt install libegl1"),
    ],
)
def test_a_missing_driver_is_named_before_any_model_loads(settings, remedy, tmp_path):
    (tmp_path / "config.json").write_text("not a model")
    result = triga(
        "train", "maniskill_ppo_smallvla", *settings, *ONE, f"policy.path={tmp_path}", env=HIDDEN, cwd=tmp_path
    )
    assert result.returncode == 2 and remedy in result.stderr and len(result.stderr.splitlines()) == 1, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["maniskill_ppo_mlp", "metaworld_ppo_mlp"])
def test_a_task_without_pixels_needs_no_driver(recipe, tmp_path):
    result = triga("train", recipe, *ONE, "eval.episodes=1", f"run.dir={tmp_path}", env=HIDDEN | {"MUJOCO_GL": "egl"})
    assert result.returncode == 0 and result.stderr.count("there will be no videos") == 1, result.stderr
    assert metrics(tmp_path)[-1]["grad_norm"] > 0


def test_importing_the_packages_and_stepping_from_state_load_no_graphics_library():
    code = """
from pathlib import Path
from triga.config import recipes
from triga_envs.adapters import metaworld
recipes.shipped()
metaworld.make("reach").reset(0, 0)
print(Path("/proc/self/maps").read_text())
"""
    mapped = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "libmujoco" in mapped and not any(name in mapped for name in ("libEGL", "libGL.", "libOpenGL", "vulkan"))


def choices():
    from triga_envs.render.opengl import Device, choose, devices

    listed = [Device(False, b"b", None), Device(False, b"a", 0), Device(False, None, 1), Device(True)]
    with pytest.raises(UserError, match=r"NVIDIA_DRIVER_CAPABILITIES.*env.device=cpu"):
        choose(listed[2:], b"a")
    return [choose(listed, gpu) for gpu in (b"a", b"b", b"unlisted", None)], [device.software for device in devices()]


def test_a_worker_renders_on_its_own_gpu_however_egl_numbers_it():
    chosen, software = apart(choices)
    assert chosen == [1, 0, 1, 3] and any(software)


@pytest.mark.slow
def test_the_doctor_reports_each_renderer_and_rate():
    """Many users export MUJOCO_GL, which must not keep ManiSkill from its own renderer."""
    report = triga("doctor", env=os.environ | {"MUJOCO_GL": "egl"}, check=True).stdout
    lines = {line[8:23].strip(): line for line in report.splitlines()}
    for name in ("maniskill", "libero", "metaworld"):
        assert lines[name].startswith("ok") and "steps a second, each with" in lines[name] and " px by " in lines[name]
    assert lines["behavior"].startswith("absent") and "setup.sh" in lines["behavior"]
    assert lines.keys() >= {"driver", "shared memory", "videos", "gymnasium"}


def test_the_doctor_names_the_command_for_each_broken_part():
    result = triga("doctor", "maniskill", "metaworld", env=HIDDEN)
    vulkan, egl = (line for line in result.stdout.splitlines() if line.startswith("BROKEN"))
    assert result.returncode == 1 and "-m triga_envs.vulkan" in vulkan and "apt install libegl1" in egl


def test_behavior_says_what_it_needs(tmp_path):
    result = triga("train", "maniskill_ppo_smallvla", "env=behavior", "env.device=auto", "smoke=true", cwd=tmp_path)
    assert result.returncode == 2 and "has no OmniGibson" in result.stderr and "env.python" in result.stderr
