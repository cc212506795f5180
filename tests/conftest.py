import gc
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from common import ROOT, VARYING_REWARD, write_model, write_rows
from triga.config import references
from triga.runner import supervisor
from triga.training import self_check
from triga_envs import machine
from triga_reasoning.env import rewards
from vlas import tiny

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    """Public data sets, which are not part of the project."""
    folder = Path(os.environ.get("TRIGA_TEST_DATA", ROOT.parent / "shared/data"))
    if not folder.is_dir():
        (pytest.fail if os.environ.get("TRIGA_REQUIRE_TEST_DATA") == "1" else pytest.skip)(f"no test data in {folder}")
    return folder.resolve()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def text(tmp_path_factory, tiny_model):
    """A recipe file: a tiny language model on five problems, with a reward that varies."""
    folder = tmp_path_factory.mktemp("text")
    for split in ("train", "test"):
        write_rows(folder / f"{split}.jsonl", [{"question": f"{split} {'+1' * n}", "answer": n} for n in range(5)])
    (folder / "text.yaml").write_text(f"""
        defaults: [text, policy: causal_lm, env: problems, algorithm: grpo, _self_]
        policy: {{path: {tiny_model}}}
        data: {{train: {folder}, instruction: ""}}
        reward: {{function: "{VARYING_REWARD.partition("=")[2]}", processes: 0}}
        rollout: {{groups: 2, group_size: 4, max_new_tokens: 6}}
        optim: {{lr: 1e-3}}
        run: {{steps: 2, save_every: 1, keep_checkpoints: 9}}
    """)
    return folder / "text.yaml"


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    import parrot

    return parrot.write(tmp_path_factory.mktemp("parrot"))


@pytest.fixture(scope="session")
def robot(tmp_path_factory):
    """A recipe file: a perceptron on the toy simulator."""
    path = tmp_path_factory.mktemp("robot") / "robot.yaml"
    path.write_text("""
        defaults: [base, policy: mlp, env: walk, algorithm: ppo, _self_]
        policy: {width: 16}
        env: {num_envs: 3}
        rollout: {groups: 2, group_size: 4}
        optim: {lr: 1e-3}
        run: {steps: 2, save_every: 1, keep_checkpoints: 9}
    """)
    return path


@pytest.fixture(scope="session")
def random_vlas(tmp_path_factory):
    """A folder with a tiny random checkpoint of each published VLA, laid out as `test_data` is."""
    import random_vlas

    return random_vlas.write(tmp_path_factory.mktemp("random_vlas"))


@pytest.fixture(scope="session")
def vla(tmp_path_factory, random_vlas):
    """Gives a recipe file: a family's tiny random checkpoint on the toy task that has a camera."""
    return vla_recipes(tmp_path_factory.mktemp("vla"), random_vlas)


@pytest.fixture(scope="session")
def reference_vla(tmp_path_factory, test_data):
    """As `vla`, with the checkpoints that the authors' own code has made, for tests whose numbers depend on those."""
    return vla_recipes(tmp_path_factory.mktemp("reference_vla"), test_data)


@pytest.fixture(scope="session")
def openpi_python(tmp_path_factory):
    """The interpreter of a venv with the real openpi-client, which needs an older NumPy than Triga does."""
    uv, venv = machine.uv(), tmp_path_factory.mktemp("openpi")
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, venv], check=True)
    packages = ["openpi-client", "typing-extensions"]
    subprocess.run([uv, "pip", "install", "--quiet", "--python", venv / "bin/python", *packages], check=True)
    return venv / "bin/python"


def vla_recipes(folder, checkpoints):
    @cache
    def recipe(family):
        own = "".join(
            f"{setting.removeprefix('policy.').replace('=', ': ', 1)}, " for setting in tiny(checkpoints, family)
        )
        own += "gripper: libero" if "openvla" in family else "denoise_steps: 3"
        own += ", horizon: 4" if family.startswith("pi") else ""
        (folder / f"{family}.yaml").write_text(f"""
            defaults: [base, policy: {family}, env: signal, algorithm: ppo, _self_]
            policy: {{{own}}}
            env: {{chunk: {1 if family == "openvla" else 2}, steps: 3}}
            rollout: {{groups: 1, group_size: 3}}
            optim: {{lr: 1e-3}}
            run: {{steps: 1, eval_every: 0}}
        """)
        return folder / f"{family}.yaml"

    return recipe


@pytest.fixture(autouse=True)
def no_earlier_verdicts(monkeypatch, tmp_path_factory):
    """A test neither reads the self-check's verdicts on this machine, nor leaves its own there."""
    monkeypatch.setattr(self_check, "cache_folder", cache(partial(tmp_path_factory.mktemp, "verdicts")))


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(rewards, "_FIRST_WAIT_S", 0.001)


@pytest.fixture(autouse=True)
def no_earlier_secrets(monkeypatch):
    """A process hides each value that a setting has read from the environment, in every later message."""
    monkeypatch.setattr(references, "_secrets", {})


@pytest.fixture(autouse=True, scope="module")
def heap_frozen_for_each_file():
    """Every run would otherwise walk all that torch has imported, which takes longer than most tiny runs do."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(supervisor, "gc", SimpleNamespace(collect=gc.collect, freeze=lambda: None, unfreeze=lambda: None))
        yield


@pytest.fixture
def traced(monkeypatch):
    """The compiled path with its graphs traced and run as they are. Generating their kernels takes minutes."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    torch._dynamo.reset()


@pytest.fixture
def untraced(monkeypatch):
    """The compiled path's layouts and caches, with nothing compiled, so that each operation can be watched."""
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)


@pytest.fixture(params=["robot", "text"])
def recipe(request):
    """Each workload in turn."""
    return request.getfixturevalue(request.param)
