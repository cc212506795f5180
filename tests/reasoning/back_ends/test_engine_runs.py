"""Whole runs on Ray, with the real vLLM and SGLang."""

import shutil
import sys
import time

import psutil
import pytest

from common import ROOT, metrics, same, trace, weights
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


@pytest.mark.parametrize("lag", [0, 1])
def test_a_harness_trains_through_it(engine, lag, tmp_path):
    game = (ROOT / "examples/reasoning/word_game_agent.py").read_text()
    paid_by_letters = game.replace("game.step(reply.content)", "'No.', sum(map(ord, reply.content)) % 5, False")
    (tmp_path / "harness.py").write_text(paid_by_letters)
    shutil.copy(ROOT / "examples/reasoning/word_game.py", tmp_path)
    own = ["env=agent", f"env.id={tmp_path / 'harness.py'}:play", f"run.max_lag={lag}", "run.steps=3", "optim.lr=1e-3"]
    own += ["rollout.groups=2", "rollout.group_size=4", "rollout.turns=2", "rollout.max_new_tokens=6"]
    own += ["data.max_prompt_tokens=64", "run.eval_every=0", "run.save_every=1", "run.keep_checkpoints=3"]
    with Job(
        tmp_path / "run", "text_grpo", f"policy.path={write_wide_model(tmp_path / 'model')}", *settings(engine), *own
    ) as job:
        job.ends()
    lines = metrics(tmp_path / "run")
    assert [(line["turns"], line["contexts"]) for line in lines] == [(2, 1)] * 3
    assert all(line["logprob_gap"] < 1e-3 for line in lines if not line["lag"])
    assert not same(weights(tmp_path / "run", 1), weights(tmp_path / "run", 3))
