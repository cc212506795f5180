"""Rewards that fail now and then, that compare a group's episodes, or that come from a model."""

import asyncio
import json
import sys

import pytest
import torch
import transformers

import tool_templates
from common import LLAMA_LIKE, ROOT, same, train, weights, write_rows, write_tokenizer
from scripted import in_turn, play
from triga import RunError, UserError, cli
from triga.bad_values import Flaw
from triga.config import recipes
from triga.ragged import Ragged
from triga.rollout.link import RunLink
from triga_reasoning.data import Problem
from triga_reasoning.env.reward_functions import Completion
from triga_reasoning.env.reward_model import RewardModel, read_score

CALCULATOR = f"{ROOT / 'examples/reasoning/calculator.py'}:calculate"
CALL = '<tool_call>{"name": "calculate", "arguments": {"expression": "1+1"}}</tool_call>'
FUNCTIONS = """
import asyncio, collections, time

seen, tries, running, most = [], collections.Counter(), 0, 0

async def judge(solution_str):
    global running, most
    tries[solution_str] += 1
    running += 1
    most = max(most, running)
    try:
        await asyncio.sleep(9 if solution_str == "hangs" else 0.001)
    finally:
        running -= 1
    if solution_str == "down" or (solution_str == "flaky" and tries[solution_str] < 3):
        raise ConnectionError("503")
    return "I think so" if solution_str == "unreadable" else 1.0

def rank(completions, messages, trainer_state, step):
    seen.append((messages, trainer_state.global_step, trainer_state.max_steps, step))
    return [len(each) + index / 10 for index, each in enumerate(messages)]

def by_row(solution_str, ground_truth):
    assert ground_truth != "1"
    return sum(map(ord, solution_str)) % 5

def slow(solution_str):
    try:
        time.sleep(60 * (solution_str == "hangs"))
    except Exception:
        return 0.0
    return 1.0

def reads_row(ground_truth, extra_info):
    return float(ground_truth) + extra_info.get("bonus", 0)

def sometimes(completions):
    return [None if "?" in each else 1.0 for each in completions]

class Game:
    def reset(self, task):
        return "go"
    def step(self, reply):
        return "", 10.0, True

def turns(completions):
    return [len(each) for each in completions]
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(FUNCTIONS)
    return tmp_path / "own.py"


@pytest.fixture(scope="module")
def with_tools(tmp_path_factory):
    model = tool_templates.write(tmp_path_factory.mktemp("hermes"))
    return [f"policy.path={model}", f"tools=['{CALCULATOR}']", "rollout.turns=3", "rollout.max_new_tokens=100"]


def scripted(recipe, settings, replies, **options):
    config = recipes.load(str(recipe), ["rollout.group_size=2", *settings])
    return play(config, in_turn(*(f"{reply}<end>" for reply in replies)), **options)[0]


def test_a_failure_is_tried_again_and_then_costs_its_group_and_is_never_a_zero(text, own):
    replies = ["flaky", "ok", "ok", "down", "unreadable", "ok", "hangs", "ok"]
    limits = ["reward.retries=2", "reward.concurrency=3", "reward.timeout_s=0.1"]
    episodes = scripted(text, [f"reward.function={own}:judge", *limits], replies, episodes=8).episodes
    assert episodes.flaw.tolist() == [Flaw.NONE] * 2 + [Flaw.FAILED] * 6
    assert episodes.total_reward[:2].tolist() == [1, 1]
    assert episodes.measures["reward_retries"].tolist() == [2, 0, 0, 2, 2, 0, 2, 0]
    assert sys.modules["triga_function_own"].most == 3


def test_a_plain_function_that_hangs_is_interrupted_and_frees_its_process(text, own):
    limits = ["reward.retries=0", "reward.processes=1", "reward.timeout_s=0.2"]
    episodes = scripted(text, [f"reward.function={own}:slow", *limits], ["hangs", "a", "b", "c"], episodes=4).episodes
    assert episodes.flaw.tolist() == [Flaw.FAILED] * 2 + [Flaw.NONE] * 2
    assert episodes.total_reward[2:].tolist() == [1, 1]


def test_an_episode_to_which_no_function_applies_is_not_scored(text, own):
    episodes = scripted(text, [f"reward.function={own}:sometimes"], "a?bc", episodes=4).episodes
    assert episodes.flaw.tolist() == [Flaw.FAILED] * 2 + [Flaw.NONE] * 2


@pytest.mark.parametrize("lag", [0, 1])
def test_a_run_counts_its_failures_and_leaves_them_out_of_its_scores(lag, text, own, tmp_path):
    settings = [f"reward.function={own}:by_row", "rollout.groups=5", f"run.max_lag={lag}"]
    lines = train(tmp_path / "run", text, *settings)
    assert sum(line["failed_groups"] for line in lines[1:] if "failed_groups" in line) == 2
    assert sum(line["episodes"] for line in lines[1:]) == 32
    assert not same(weights(tmp_path / "run", 1), weights(tmp_path / "run", 2))
    report = json.loads((tmp_path / "run/eval/step_2.json").read_text())
    assert (report["count"], lines[-1]["eval/failed_episodes"]) == (4, 1)
    assert "1 episodes left out, which could not be scored" in report["protocol"]["departures"]


def test_an_evaluation_that_loses_many_episodes_gives_no_score(text, own, tmp_path, capsys):
    own.write_text("def judge(ground_truth):\n    assert ground_truth not in '12'\n    return 1.0")
    lines = train(tmp_path / "run", text, f"reward.function={own}:judge", "rollout.groups=5", "run.keep_best=true")
    assert {key: value for key, value in lines[-1].items() if key.startswith("eval/")} == {"eval/failed_episodes": 2}
    assert "eval/failed_episodes 2" in capsys.readouterr().err
    assert (tmp_path / "run/report.html").exists()
    assert cli.main(["eval", str(tmp_path / "run")]) != 0
    assert "no score, since 2 of its 5 episodes" in capsys.readouterr().err


def test_every_pass_at_k_is_of_the_same_problems(text, own, tmp_path):
    """Only the problem that loses an attempt is ever solved."""
    own.write_text(
        "import itertools\nsolved = itertools.count()\n"
        "def judge(ground_truth):\n    return ground_truth == '1' and 1 / bool(next(solved))"
    )
    settings = [f"reward.function={own}:judge", "reward.retries=0", "eval.samples=3", "eval.temperature=1"]
    line = train(tmp_path / "run", text, *settings, "run.steps=1")[0]
    assert [line[f"eval/pass@{k}"] for k in (1, 2, 3)] == [0, 0, 0]
    assert line["eval/success"] == 2 / 14


def test_a_run_stops_if_its_judge_stays_down(text, own, tmp_path):
    own.write_text("calls = []\ndef judge(solution_str):\n    calls.append(1)\n    return 1 / (len(calls) <= 8)")
    with pytest.raises(RunError, match=r"the last 3 steps.*could not be scored"):
        train(tmp_path / "run", text, f"reward.function={own}:judge", "run.steps=9", "run.eval_every=0")


@pytest.mark.parametrize("slots", [1, 3, 4])
def test_a_function_of_lists_gets_whole_groups_however_their_episodes_end(slots, text, with_tools, own):
    """In each group, one episode calls the tool, and so ends a turn after the other."""
    calls = iter([True, False, False, True])
    config = recipes.load(str(text), [*with_tools, f"reward.function={own}:rank", "rollout.group_size=2"])
    batch, _ = play(config, lambda prompt: f"{CALL * ('t:' not in prompt and next(calls))}<end>", 4, slots)
    roles = [
        [[message["role"] for message in each] for each in seen[0]] for seen in sys.modules["triga_function_own"].seen
    ]
    long, short = ["assistant", "tool", "assistant"], ["assistant"]
    assert roles == [[long, short], [short, long]]
    assert batch.actions.reward.tolist() == pytest.approx([0, 3, 1.1, 1, 0, 3.1])
    assert batch.episodes.total_reward.tolist() == pytest.approx([3, 1.1, 1, 3.1])


@pytest.mark.parametrize("lag", [0, 1])
def test_a_function_is_told_the_step(lag, text, own, tmp_path):
    train(
        tmp_path / "run", text, f"reward.function={own}:rank", "run.eval_every=0", "run.steps=3", f"run.max_lag={lag}"
    )
    seen = sys.modules["triga_function_own"].seen
    assert [len(messages) for messages, *_ in seen] == [4] * 6
    assert lag or [each[1:] for each in seen[::2]] == [(0, 3, 0), (1, 3, 1), (2, 3, 2)]


def test_a_warm_up_need_not_fill_its_last_group(text, own, tmp_path):
    settings = [f"reward.function={own}:rank", "warmup.episodes=3", "run.steps=1", "run.eval_every=0"]
    assert train(tmp_path / "run", text, *settings)[-1]["episodes"] == 8


def test_a_text_env_can_have_tools_and_a_reward_function(with_tools, own):
    settings = [*with_tools, f"env.id={own}:Game", f"reward.function={own}:turns", "reward.processes=0"]
    batch = scripted("text_grpo", settings, [CALL, "no", "done"], episodes=2)
    assert batch.episodes.total_reward.tolist() == [13, 11]
    assert batch.episodes.measures["tool/calls"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("row", "settings", "reward"),
    [
        ({"Question": "q", "Final Answer": "4"}, [], 4),
        ({"answer": 1, "right": 4}, ["data.answer_key=right"], 4),
        ({"prompt": [{"role": "user"}], "reward_model": {"ground_truth": 4}, "extra_info": {"bonus": 1}}, [], 5),
    ],
)
def test_under_a_text_env_a_function_gets_the_rows_answer(row, settings, reward, tiny_model, own, tmp_path):
    settings = [*settings, f"policy.path={tiny_model}", f"data.train={write_rows(tmp_path / 'rows.jsonl', [row])}"]
    settings += [f"env.id={own}:Game", f"reward.function={own}:reads_row", "reward.processes=0"]
    assert scripted("text_grpo", settings, "ab", episodes=2).episodes.total_reward.tolist() == [10 + reward] * 2


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model("llama", **write_tokenizer(folder), **LLAMA_LIKE, num_labels=1)
    transformers.AutoModelForSequenceClassification.from_config(settings).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("placed", [[], pytest.param(["placement.teacher=cpu:1"], marks=pytest.mark.long)])
def test_a_classifier_scores_the_whole_conversation_as_transformers_does(placed, text, classifier, tmp_path):
    settings = ["reward.function=null", f"reward.model={classifier}", "engine.batch_decisions=3", *placed]
    train(tmp_path, text, *settings)
    assert not same(weights(tmp_path, 1), weights(tmp_path, 2))
    transcript = json.loads((tmp_path / "episodes/step_2/episode_1.json").read_text())
    messages = [{"role": "user", "content": "test +1"}, {"role": "assistant", "content": transcript["completion"]}]
    inputs = transformers.AutoTokenizer.from_pretrained(classifier).apply_chat_template(messages, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(classifier)(**inputs).logits.item()
    assert transcript["reward"] == pytest.approx(expected, abs=1e-5)


def test_the_plan_places_and_counts_a_reward_model(text, classifier, capsys):
    cluster = ["cluster.nodes=1", "cluster.gpus_per_node=2", "placement.trainer=0", "placement.engine=0"]
    assert cli.main(["plan", str(text), f"reward.model={classifier}", *cluster, "placement.teacher=1"]) == 0
    assert "The reward model has about" in capsys.readouterr().out


def test_a_judging_model_writes_the_score(text, parrot, tmp_path):
    """The parrot answers this question with 13."""
    judge = "reward.judge='5+8? Reply in <answer></answer>.{answer}'"
    settings = [f"reward.model={parrot / 'plain'}", judge, "reward.function=null", "rollout.max_new_tokens=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Completion, "answer", property(lambda _: "", lambda *_: None))
        (line,) = train(tmp_path, text, *settings, "run.steps=1", "run.eval_every=0")
    assert line["reward"] == 13


@pytest.mark.parametrize(
    ("reply", "score"),
    [("Step 1 is fine. Score: 7/10<end>", 7), ("<think>9</think>-0.5<end>", -0.5), ("Good.<end>", None), ("8", None)],
)
def test_a_judges_reply_is_read_or_is_a_failure(reply, score, text, tiny_model):
    config = recipes.load(str(text), [f"reward.model={tiny_model}", "reward.judge='{question}|{answer}|{reference}'"])
    tokenizer, asked = transformers.AutoTokenizer.from_pretrained(tiny_model), []

    class Judge:
        async def label(self, obs, keys):
            asked.extend(map(tokenizer.decode, obs["prompt"].tuples()))
            return Ragged.of(ids := torch.tensor(tokenizer.encode(reply)), torch.tensor([len(ids)]))

    completions = [
        Completion(Problem("row", "q", "", reference), "", "", "", [], 1, False, answer="{reference}<turn>")
        for reference in (None, 0)
    ]
    unanswered, found = asyncio.run(RewardModel(config, RunLink(Judge())).scores(completions))
    assert asked == ["q|{reference}|0<turn>A:"]
    assert "that row has no answer" in str(unanswered.error)
    assert (None if found.error else found.value) == score


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("8 (on a scale of 0-10)", None),
        ("I rate it 3 (out of 10).", None),
        ("On a score of 0 to 10, I give it 7.", None),
        ("3 out of 10.", 3),
        ("<score>3</score>", 3),
        ("Score: .5", 0.5),
        ("Score: \N{MINUS SIGN}1", -1),
        ("Score: 7,5", None),
        ("Score: $\\boxed{6}$", 6),
        ("Score: 2\nThe correct answer is \\boxed{72}.", 2),
        ("The answer \\boxed{72} is wrong. I give it 0 out of 10.", None),
        ("Score: 3/10. To get a score of 10 it would need a proof.", 3),
        ("I cannot rate this: the answer 42 has no working.", None),
        ("**9**/10", 9),
        ("7.5/10.0", 7.5),
        ("Rating: 2\nThe answer should be 1440.", 2),
        ('{"score": 4, "errors": 2}', 4),
        ("Step 2 is wrong. [[1]]", 1),
        ("Step 2 is wrong, so 5.", None),
        ("Score: 8 - 2 errors, and 1 typo", 8),
        ("Score: 7-8, for step 2 is wrong", None),
        ("Score: 6 \N{EN DASH} 7", None),
        ("On a scale of 0 to 10, my rating: 7.", 7),
    ],
)
def test_a_score_is_never_guessed(reply, score):
    assert read_score(reply) == score


def test_the_wrong_kind_of_reward_model_is_refused(text, tiny_model, classifier, tmp_path):
    for settings, message in {
        (f"reward.model={tiny_model}",): "no sequence classifier.*set reward.judge",
        (f"reward.model={classifier}", "reward.judge='{answer}'"): "Unset reward.judge",
        (f"reward.model={tiny_model}", "reward.judge=good"): "must hold {answer}",
        ("reward.function=model",): "need reward.model",
    }.items():
        with pytest.raises(UserError, match=message):
            train(tmp_path / "run", text, *settings)


UNRELIABLE = '''
import itertools, random, threading

calls, verdicts = itertools.count(), itertools.count()

def calculate(expression: str) -> str:
    """Works it out.

    Args:
        expression: What.
    """
    if next(calls) % 8 == 0:
        threading.Event().wait()
    return "42"

async def judge(solution_str):
    return "unreadable" if next(verdicts) % 20 == 0 else len(solution_str) % 7 + random.random()
'''


@pytest.mark.long
@pytest.mark.parametrize("retries", [0, 3])
def test_fifty_steps_finish_while_tools_hang_and_the_judge_fails(retries, text, parrot, tmp_path):
    (own := tmp_path / "own.py").write_text(UNRELIABLE)
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "6*7? Use the tool.", "answer": 42}])
    settings = [f"policy.path={parrot / 'plain'}", f"data.train={rows}", f"tools=['{own}:calculate']", "optim.lr=1e-6"]
    settings += [f"reward.function={own}:judge", f"reward.retries={retries}", "rollout.tool_timeout_s=0.1"]
    settings += ["rollout.turns=2", "rollout.max_new_tokens=80", "rollout.groups=4", "rollout.temperature=0.3"]
    lines = train(tmp_path / "run", text, *settings, "run.steps=50", "run.eval_every=0", "run.save_every=0")
    total = {key: sum(line.get(key, 0) for line in lines) for key in ("tool/calls", "tool/errors", "reward_retries")}
    assert len(lines) == 50
    assert total["tool/errors"] / total["tool/calls"] == pytest.approx(1 / 8, abs=0.03)
    assert sum(line.get("failed_groups", 0) for line in lines) == (0 if retries else 40)
    assert total["reward_retries"] / 50 == pytest.approx(1 / 19 if retries else 0, abs=0.005)
