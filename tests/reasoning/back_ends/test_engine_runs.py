"""Whole runs on Ray, with the real vLLM and SGLang."""

import sys
import time

import psutil
import pytest

from common import metrics, same, trace, weights
from jobs import EAVESDROPPED, Job, learns_arithmetic
from standalone import ENGINES, settings, write_wide_model

pytestmark = pytest.mark.parametrize("engine", ENGINES)

SWITCHES = ("VLLM_HOST_IP", "VLLM_NO_USAGE_STATS", "SGLANG_HOST_IP", "DO_NOT_TRACK", "HF_HUB_OFFLINE")


def test_a_run_calls_nobody_and_resumes_after_its_engine_is_killed(engine, text, tmp_path, monkeypatch):
    for name in SWITCHES:  # Triga must set its own
        monkeypatch.delenv(name, raising=False)
    private = ["unshare", "--map-root-user", "--net", sys.executable, "-c", EAVESDROPPED]
    folder, model = tmp_path / "run", f"policy.path={write_wide_model(tmp_path / 'model')}"
    turns = ["placement.take_turns=true", "warmup.episodes=2", "run.steps=8", "data.max_prompt_tokens=32"]
    with Job(folder, text, model, *settings(engine), *turns, prefix=private) as job:
        job.until_step(2)
        worker = psutil.Process(job.pid("engine 0"))
        orphans = set(worker.children(recursive=True))
        job.seen |= orphans
        worker.kill()
        deadline = time.monotonic() + 60
        job.until(lambda: not orphans & set(job.alive()) or time.monotonic() > deadline)
        assert orphans and not orphans & set(job.alive())
        assert "engine 0 died" in job.ends()
    assert [line["logprob_gap"] < 1e-3 for line in metrics(folder)[1:]] == [True] * 8
    assert not same(weights(folder, 1), weights(folder, 8))
    assert {"sleep", "wake", "load", "act"} <= {span["name"] for span in trace(folder)["engine 0"]}


@pytest.mark.parametrize("rank", [0, 2])
def test_ppo_trains_its_critic_and_its_policy(engine, rank, text, tmp_path):
    model = [f"policy.path={write_wide_model(tmp_path / 'model')}", f"policy.lora_rank={rank}"]
    ppo = ["algorithm=ppo", "algorithm.credit=token", "run.steps=3", "run.eval_every=0", "data.max_prompt_tokens=32"]
    with Job(tmp_path / "run", text, *model, *settings(engine), *ppo) as job:
        job.ends()
    lines, before, after = metrics(tmp_path / "run"), weights(tmp_path / "run", 1), weights(tmp_path / "run", 3)
    assert all(line["logprob_gap"] < 1e-3 for line in lines) and lines[0]["value/std"] == 0 < lines[-1]["value/std"]
    assert {name.startswith("value_head") for name in after if not after[name].equal(before[name])} == {True, False}


def test_the_arithmetic_recipe_learns(engine, tmp_path):
    learns_arithmetic(tmp_path, *settings(engine), "data.max_prompt_tokens=32")
