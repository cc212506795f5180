"""Problems in training, and reward functions."""

import json
import os
import threading
import time

import psutil
import pytest

from common import VARYING_REWARD, same, train, weights, write_rows
from triga import RunError, UserError
from triga.config import recipes
from triga_reasoning import grader
from triga_reasoning.data import DataConfig
from triga_reasoning.env.rewards import Rewards

MESSAGES = [{"role": "user", "content": "2+2?"}]


def test_long_prompts_are_counted_and_dropped(text, tmp_path, caplog):
    train(tmp_path / "some", text, "data.max_prompt_tokens=12", "run.steps=0", "run.allow=[partial_eval]")
    assert "data.train: 3 of 5 prompts are longer" in caplog.text
    episodes = json.loads((tmp_path / "some/eval/step_0.json").read_text())["episodes"]
    assert [episode["task"] for episode in episodes] == ["test.jsonl:1", "test.jsonl:2", "test.jsonl:3"]
    with pytest.raises(UserError, match="every prompt is longer"):
        train(tmp_path / "none", text, "data.max_prompt_tokens=2")


def test_repeats_of_a_prompt_are_counted_and_keep_their_own_answers(text, tmp_path, caplog):
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "ab"[n % 2], "answer": n} for n in range(6)])
    train(tmp_path / "run", text, f"data.eval={rows}", "run.steps=0", "eval.record=6")
    assert "data.eval: 4 of 6 rows repeat an earlier prompt" in caplog.text
    kept = [json.loads((tmp_path / f"run/episodes/step_0/episode_{n}.json").read_text()) for n in range(6)]
    assert [(each["prompt"][0], each["gold"]) for each in kept] == [("ab"[n % 2], str(n)) for n in range(6)]


def with_reward(text, tmp_path, source, *settings):
    (tmp_path / "mine.py").write_text(source)
    return train(tmp_path / "run", text, f"reward.function={tmp_path}/mine.py:score", "run.steps=1", *settings)


def test_a_reward_function_gets_verls_keywords(text, tmp_path):
    row = {"data_source": "src", "prompt": MESSAGES, "reward_model": {"ground_truth": [4]}, "extra_info": {"pay": 7}}
    source = """async def score(*, data_source, solution_str, ground_truth, extra_info):
        assert (data_source, type(solution_str), ground_truth) == ("src", str, [4])
        return {"score": extra_info["pay"]}"""
    (line,) = with_reward(text, tmp_path, source, f"data.train={write_rows(tmp_path / 'rows.jsonl', [row])}")
    assert (line["reward"], line["success"]) == (7, 1)


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("def scores(**k): return 0", UserError, "Did you mean scores"),
        ("def score(response): return 0", UserError, "solution_str.*missing.*response"),
        ("import nowhere", UserError, "imports nowhere, which .* lacks"),
        ("def score(**k): return float('nan')", RunError, r"spoiled every step: \w+\.jsonl:\d.* not a finite number"),
        ("def score(**k): pass", UserError, "returned None"),
        ("def score(**k): return 1 / 0", RunError, r"(?s)test\.jsonl:1.*mine\.py.*ZeroDivisionError"),
    ],
)
def test_a_faulty_reward_function_is_never_scored_as_zero(source, kind, message, text, tmp_path):
    with pytest.raises(kind, match=message):
        with_reward(text, tmp_path, source)


@pytest.mark.slow
def test_smollm_takes_steps_on_gsm8k(test_data, tmp_path):
    settings = ["policy.path=HuggingFaceTB/SmolLM2-135M-Instruct", f"data.train={test_data / 'gsm8k'}", VARYING_REWARD]
    lines = train(tmp_path, "math_grpo", *settings, "smoke=true", "run.save_every=1")
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in lines[1:])
    assert not same(weights(tmp_path, 1), weights(tmp_path, 2))
    assert "<|im_start|>user\n" in json.loads((tmp_path / "episodes/step_2/episode_0.json").read_text())["prompt"]


REWARDS = """
import asyncio, os, signal

def score(solution_str):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as graders with a time limit do, which only a main thread may
    return {"score": asyncio.run(asyncio.sleep(0, 3)), "pid": os.getpid()}

async def remote(solution_str):
    return len(solution_str)

def crash(solution_str):
    os._exit(1)
"""


def test_several_rewards_are_weighed_and_slow_ones_run_in_processes(text, tmp_path):
    functions = f"reward.function=['{tmp_path}/mine.py:score', '{tmp_path}/mine.py:remote', grader]"
    settings = [functions, "reward.weights=[2, 0.5, 9]", "reward.processes=1"]
    line = with_reward(text, tmp_path, REWARDS, *settings)[-1]
    assert (line["reward/score"], line["reward/grader"]) == (3, 0) and line["reward/remote"] > 1
    assert line["reward"] == pytest.approx(6 + line["reward/remote"] / 2)
    pid = json.loads((tmp_path / "run/episodes/step_1/episode_0.json").read_text())["details"]["pid"]
    assert pid != os.getpid() and not psutil.wait_procs([p for p in psutil.process_iter() if p.pid == pid], 10)[1]
    with pytest.raises(RunError, match=r"a process that runs .*crash died"):
        train(tmp_path / "crashed", text, f"reward.function={tmp_path}/mine.py:crash", "reward.processes=1")


def test_no_thread_of_the_reward_processes_is_left_to_race_with_pythons_exit(text):
    rewards = Rewards(recipes.load(str(text), ["reward.processes=1"]))
    earlier = set(threading.enumerate())
    hung = rewards._pool.submit(time.sleep, 600)
    started = set(threading.enumerate()) - earlier
    rewards.close()
    assert started and not any(thread.is_alive() for thread in started)
    assert hung.done()


def test_avg_and_pass_at_k(text, tmp_path, monkeypatch):
    async def grade(self, completion, gold, whole):
        return grader.Verdict(gold in "01" and len(completion) % 2 == 0 and completion < "P", completion, None)

    monkeypatch.setattr(grader.Grader, "grade", grade)
    (line,) = train(tmp_path, text, "run.steps=0", "eval.samples=8", "eval.temperature=1", "reward.function=null")
    episodes = json.loads((tmp_path / "eval/step_0.json").read_text())["episodes"]
    assert [episode["task"] for episode in episodes] == [f"test.jsonl:{row}" for row in range(1, 6) for _ in range(8)]
    assert line["eval/pass@8"] == 2 / 5 > line["eval/avg@8"] == sum(episode["success"] for episode in episodes) / 40
    with pytest.raises(UserError, match="needs attempts that differ"):
        train(tmp_path / "greedy", text, "eval.samples=2")


def test_rows_with_no_answer_are_dropped_only_if_asked(tmp_path, caplog):
    rows = write_rows(tmp_path / "rows.jsonl", [{"problem": "1+1", "answer": answer} for answer in ("2", "")])
    with pytest.raises(UserError, match=r"rows.jsonl:2 has no answer"):
        DataConfig(str(rows)).load(graded=True)
    assert len(DataConfig(str(rows), drop_unanswered=True).load(graded=True)["data.train"]) == 1
    assert "dropped 1 of 2 rows" in caplog.text
