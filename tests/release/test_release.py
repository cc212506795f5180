"""Every way to install what is committed, and the report in a real browser: bash tests/run.sh long"""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

from common import ROOT, metrics, train
from reports import HOSTILE, make_hostile
from triga_envs import machine

pytestmark = pytest.mark.long

UV = shutil.which(machine.uv() or "uv")
PURE = ["antlr4-python3-runtime", "bddl"]
SGLANGS_KERNELS = [
    "flashinfer-python",
    "sgl-deep-ep",
    "sgl-deep-gemm",
    "sgl-deepseek-recipe",
    "sgl-fa3",
    "sgl-flash-mla",
]
SGLANGS_KERNELS += ["sglang-kernel", "tml-renderers"]
"""Left out of the resolution, because an index that trails PyPI lacks the versions that SGLang pins."""


def outside_any_venv(**variables):
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV")} | variables
    env["PATH"] = os.pathsep.join(
        part for part in env["PATH"].split(os.pathsep) if "venv" not in part and "triga" not in part
    )
    return env


def shell(script, cwd, **variables):
    env = outside_any_venv(**variables)
    result = subprocess.run(["bash", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    return tmp_path / "clone"


def test_a_fresh_clone_with_an_empty_home_trains_even_after_an_interrupted_install(clone, tmp_path):
    (home := tmp_path / "home").mkdir()
    command, env = "bash requirements/install.sh embodied --model openvla", outside_any_venv(HOME=str(home))
    with subprocess.Popen(command.split(), cwd=clone, env=env, start_new_session=True) as first:
        while not list(clone.glob(".venv/lib/*/site-packages/torch")):
            assert first.poll() is None
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGKILL)
    script = f"{command}; source switch_env openvla; python examples/embodied/train.py smoke=true run.dir=run"
    assert "ok      maniskill" in shell(script, clone, HOME=str(home)) and metrics(clone / "run")[-1]["grad_norm"] > 0


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_both_default_recipes_train_outside_the_checkout(source, clone, tmp_path):
    shell(f"{UV} build --quiet --wheel", clone)
    url = next(clone.glob("dist/*.whl")).as_uri() if source == "wheel" else f"git+{clone.as_uri()}"
    shell(f"source requirements/venv.sh; make_venv {tmp_path}/venv 'triga[embodied] @ {url}'", clone)
    shutil.rmtree(clone)
    for recipe in ("maniskill_ppo_smallvla", "arithmetic_grpo_smollm"):
        shell(f"venv/bin/triga train {recipe} smoke=true run.dir={recipe}", tmp_path, HF_HOME=HF_HOME)
        assert metrics(tmp_path / recipe)[-1]["step"] == 2 and (tmp_path / recipe / "report.html").exists()


def test_the_base_install_runs_maths_and_the_manual_builds(clone):
    shell("bash requirements/install.sh docs; bash requirements/install.sh agentic --device cpu --venv maths", clone)
    shell("source switch_env reason; python examples/reasoning/train.py smoke=true run.dir=run", clone)
    assert metrics(clone / "run")[-1]["step"] == 2 and not list(clone.glob("maths/lib/*/site-packages/mani_skill"))
    assert "own_loss.py.txt" in (clone / "site/extending.html").read_text()


@pytest.mark.parametrize(
    "extras", [["embodied"], ["agentic-vllm", "megatron"], ["agentic-sglang", "megatron"]], ids="+".join
)
def test_each_target_resolves_for_linux_with_cuda_and_needs_no_compiler(extras, tmp_path):
    """The packages that it may build are pure Python."""
    flags = [f"--extra {extra}" for extra in extras] + [f"--no-binary {name}" for name in PURE]
    if "agentic-sglang" in extras:
        (tmp_path / "without.txt").write_text("".join(f"{name}; sys_platform == 'none'\n" for name in SGLANGS_KERNELS))
        flags += [f"--overrides {tmp_path}/without.txt"]
    platform = "--python-platform x86_64-manylinux_2_36 --python-version 3.11 --only-binary :all:"
    resolved = shell(
        f"{UV} pip compile pyproject.toml -c requirements/constraints.txt {platform} {' '.join(flags)}", ROOT
    )
    assert "nvidia-cublas" in resolved


def test_in_a_browser_the_report_draws_plays_and_shows_model_text_as_text(text, tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "this needs Chromium: `sudo apt install chromium`"
    small = ["run.steps=2", "eval.episodes=4", "eval.record=2", f"env.id={ROOT}/examples/own_env.py:Reach"]
    train(tmp_path / "robot", "gymnasium_ppo_mlp", *small)
    train(tmp_path / "text", text)
    make_hostile(tmp_path / "text")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page, heard, requests = browser.new_context(offline=True).new_page(), [], []
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda what: heard.append(what))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(tmp_path / "robot/report.html").as_uri())
        assert sum(line.bounding_box()["width"] > 100 for line in page.locator("polyline:visible").all()) >= 8
        by_step = page.locator("svg:visible").first.text_content()
        page.locator("#by-experience").check()
        assert page.locator("svg:visible").first.text_content() != by_step
        assert page.locator("video").count() == 8  # two each of the first and last evaluation and training step
        for video in page.locator("video").all():
            video.scroll_into_view_if_needed()
            played = "v => new Promise(done => v.play().then(() => setTimeout(() => done(v.played.end(0)), 500)))"
            assert video.evaluate(played) > 0 and video.evaluate("v => v.videoWidth") > 0
        page.goto(Path(tmp_path / "text/report.html").as_uri())
        assert page.locator("pre").nth(1).inner_text() == HOSTILE and page.title() == "text · Triga"
    assert not heard and all(url.startswith(("file:", "data:")) for url in requests)
