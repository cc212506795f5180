"""A user's own multi-turn environment."""

import json
import runpy

import pytest
from transformers import AutoTokenizer

from common import ROOT, metrics, same, train, weights, write_rows
from ranks import collect
from triga import RunError, UserError
from triga.config import recipes

GAME = ROOT / "examples/reasoning/word_game.py"
ECHO = """
import asyncio, json, pathlib

class Echo:
    def __init__(self, log=None):
        self.log, self.heard = log, []

    def reset(self, task):
        self.task = task
        word = str(task.get("word", task["seed"] % 10))
        return [{"role": "system", "content": "s"}, {"role": "user", "content": word}]

    async def step(self, reply):
        await asyncio.sleep(0)
        self.heard.append([reply, reply.cut_off, reply.is_last])
        self.info = {"heard": len(self.heard), "text": reply}
        return f"<turn>{len(self.heard)}", sum(map(ord, reply)) % 5 / 4, len(self.heard) == 3

    def close(self):
        if self.log:
            with pathlib.Path(self.log).open("a") as file:
                file.write(json.dumps([self.task, self.heard]) + "\\n")
"""


@pytest.fixture
def own(tiny_model, tmp_path):
    """Gives the overrides of `text_grpo` for an environment with this source."""

    def settings(source=ECHO):
        file = tmp_path / "own.py"
        file.write_text(source)
        sizes = ["rollout.groups=2", "rollout.group_size=2", "rollout.max_new_tokens=3", "eval.episodes=2"]
        return [f"policy.path={tiny_model}", f"env.id={file}:Echo", *sizes, "optim.lr=1e-3", "run.steps=2"]

    return settings


def logged(file):
    return list(map(json.loads, file.read_text().splitlines()))


@pytest.mark.parametrize(
    ("chat", "first", "between"), [(True, "s<turn>{}<turn>A:", "<turn>{}<turn>A:"), (False, "s\n\n{}", "{}")]
)
def test_each_prompt_is_the_last_with_the_reply_and_the_response(chat, first, between, own, tiny_model, tmp_path):
    log = tmp_path / "log"
    _, batch = collect(recipes.load("text_grpo", [*own(), f"env.kwargs.log={log}", f"data.chat={chat}"]))
    decode = AutoTokenizer.from_pretrained(tiny_model).decode
    prompts, replies = (list(map(decode, batch.inputs[name].tuples()[:3])) for name in ("prompt", "completion"))
    assert prompts[0] == first.format(batch.episodes.seed[0] % 10)
    assert prompts[1:] == [prompts[turn] + replies[turn] + between.format(turn + 1) for turn in (0, 1)]
    assert [[reply, True, False] for reply in replies] in [heard for _, heard in logged(log)]
    assert batch.actions.reward[:3].tolist() == [sum(map(ord, reply)) % 5 / 4 for reply in replies]
    assert batch.episodes.success.tolist() == (batch.episodes.total_reward >= 1).tolist()
    seeds = batch.episodes.seed.tolist()
    assert seeds[0] == seeds[1] != seeds[2] and sorted(task["seed"] for task, _ in logged(log)) == sorted(seeds)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_it_trains_evaluates_and_resumes(algorithm, own, tmp_path):
    settings = [*own(), f"algorithm={algorithm}", "run.save_every=1", "run.eval_every=1"]
    lines = train(tmp_path / "whole", "text_grpo", *settings)
    assert lines[-1]["turns"] == lines[-1]["eval/info/heard"] == 3 and lines[-1]["logprob_gap"] < 1e-5
    assert not same(weights(tmp_path / "whole", 1), weights(tmp_path / "whole", 2))
    train(tmp_path / "parts", "text_grpo", *settings, "run.steps=1")
    assert train(tmp_path / "parts", "text_grpo", *settings) == lines
    transcript = json.loads((tmp_path / "whole/episodes/step_2/episode_1.json").read_text())
    assert transcript["task"] == "Echo, seed 1" and transcript["prompt"].startswith("s<turn>1<turn>A:")


def test_rows_are_tasks_whatever_their_columns(own, tmp_path):
    (tmp_path / "train.csv").write_text("word;seed\ncrane;1\nslate;2\n")
    held_out = write_rows(tmp_path / "test.jsonl", [{"word": "adieu", "hints": ["a"]}])
    data = [f"data.train={tmp_path / 'train.csv'}", f"data.eval={held_out}", "eval.episodes=null", "run.steps=1"]
    train(tmp_path / "run", "text_grpo", *own(), *data, f"env.kwargs.log={tmp_path / 'log'}")
    tasks = [task for task, _ in logged(tmp_path / "log")]
    assert tasks[0] == {"seed": 0, "word": "adieu", "hints": ["a"]}
    assert {(task["word"], task["seed"]) for task in tasks[1:5]} == {("crane", 1), ("slate", 2)}


def test_success_and_info_may_be_methods(own, tmp_path):
    methods = (
        ECHO.replace("self.info =", "self.notes =")
        + "    def success(self): return False\n    def info(self): return self.notes"
    )
    (line,) = train(tmp_path / "run", "text_grpo", *own(methods), "run.steps=1", "run.eval_every=0")
    assert line["success"] == 0 < line["reward"] and line["info/heard"] == 3


def test_an_episode_ends_when_its_turns_or_its_tokens_run_out(own, tmp_path):
    (line,) = train(tmp_path / "short", "text_grpo", *own(), "rollout.turns=1", "run.steps=1", "run.eval_every=0")
    assert line["info/heard"] == 1
    (tmp_path / "bare.yaml").write_text("defaults: [text, policy: causal_lm, env: text, algorithm: grpo]")
    with pytest.raises(UserError, match=r"was not done after its first turn.*rollout\.turns"):
        train(tmp_path / "unsaid", tmp_path / "bare.yaml", *own(), "run.eval_every=0")
    wordy = own(
        ECHO.replace('f"<turn>{len(self.heard)}"', '"x" * 5000').replace("self.task = task", "self.success = True")
    )
    (line,) = train(tmp_path / "long", "text_grpo", *wordy, "run.steps=1", "run.eval_every=0")
    assert line["turns"] == line["cut_off"] == line["success"] == 1


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("await asyncio.sleep(0)", "{}['key']", RunError, r"(?s)Echo failed on Echo, seed 0:.*own.py.*KeyError: 'key'"),
        ("self.task = task", "raise SystemExit(0)", RunError, "exit"),
        (", len(self.heard) == 3", "", UserError, r"and not \(messages, reward, done\)"),
        ('"role": "system", ', "", UserError, "reset gave .* a `role` and a `content`"),
        ('f"<turn>{len(self.heard)}"', "[]", UserError, r"step gave \[\] for the model to read"),
        ('"content": "s"', '"content": "s" * 300', UserError, "begins with 305 tokens.*data.max_prompt_tokens=256"),
        ("log=None", "log", UserError, "cannot be called with env.kwargs: missing a required argument: 'log'"),
        ("def reset", "def start", UserError, r"must make an object with reset\(task\)"),
    ],
)
def test_mistakes_are_named(old, new, error, message, own, tmp_path):
    with pytest.raises(error, match=message):
        train(tmp_path / "run", "text_grpo", *own(ECHO.replace(old, new)))


def test_a_reward_that_is_not_finite_costs_only_its_episode(own, tmp_path):
    flawed = own(ECHO.replace("% 5 / 4,", "% 5 / 4 if self.task['seed'] % 2 else float('nan'),"))
    train(tmp_path / "run", "text_grpo", *flawed, "rollout.groups=8", "run.eval_every=0", "run.max_bad_steps=0")
    assert all(0 < line["bad_episodes"] < 16 and line["grad_norm"] > 0 for line in metrics(tmp_path / "run"))


def test_settings_that_belong_to_problems_are_refused(own):
    with pytest.raises(UserError, match="no row has an answer for the grader"):
        recipes.load("math_grpo", ["env=text", *own(), "reward.function=grader"])


def test_the_example_game_is_won_only_by_reading_its_replies():
    game = runpy.run_path(str(GAME))

    def wins(player):
        won = 0
        for seed in range(500):
            env = game["WordGame"]()
            opening = env.reset({"seed": seed})
            assert opening == game["WordGame"]().reset({"seed": 0})
            hint, reward, done = env.step("apple")
            won += reward if done else env.step(player(hint))[1]
        return won / 500

    assert wins(lambda hint: next(part for part in hint[4:].split(",") if "not " not in part)) == 1
    assert wins(lambda hint: "river") < 0.04 and wins(lambda hint: hint) < 0.04
    assert wins(lambda hint: " ".join(game["WORDS"])) < 0.04
