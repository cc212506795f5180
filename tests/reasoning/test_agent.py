"""`env=agent`: harnesses that call the policy with the real OpenAI client."""

import asyncio
import json
import logging
import textwrap

import pytest

import tool_templates
from common import ROOT, same, train, weights
from scripted import Script, in_turn, play
from triga import RunError, UserError
from triga.bad_values import Flaw
from triga.config import recipes
from triga_reasoning.model import turns

HEAD = """
import asyncio, json, pathlib, threading, time
import openai

SHARED = openai.OpenAI(api_key="none", max_retries=0)
FIRST, SANDBOXES = iter([True]), threading.Semaphore(1)
COUNT = {"properties": {"count": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "repeat", "parameters": COUNT}}]

def user(text):
    return {"role": "user", "content": text}

def run(task, endpoint):
    client = SHARED.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
    def ask(messages, **options):
        return client.chat.completions.create(model=endpoint.model, messages=messages, **options).choices[0]
"""
TWO_TURNS = """
first = ask([user(str(task["seed"] % 10))]).message
second = ask([user(str(task["seed"] % 10)), first, user("more")]).message
return sum(map(ord, second.content)) % 5 / 4
"""
REPEAT = tool_templates.FORMATS["qwen3.5"].reply


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_templates.write(tmp_path_factory.mktemp("agent"), "qwen3.5")


@pytest.fixture
def agent(model, tmp_path):
    """Gives the overrides of `text_grpo` for a harness with this body."""

    def settings(body, *overrides):
        (tmp_path / "harness.py").write_text(HEAD + textwrap.indent(textwrap.dedent(body), "    "))
        sizes = ["rollout.groups=2", "rollout.group_size=2", "rollout.max_new_tokens=200", "eval.episodes=2"]
        own = ["env=agent", f"env.id={tmp_path / 'harness.py'}:run", "optim.lr=1e-3", "run.steps=2"]
        return [f"policy.path={model}", *own, *sizes, *overrides]

    return settings


def scripted(settings, *replies, **options):
    return play(recipes.load("text_grpo", settings), in_turn(*(f"{reply}<end>" for reply in replies)), **options)


@pytest.mark.parametrize("streams", [False, True])
def test_a_call_that_extends_the_last_keeps_the_very_tokens_that_were_sampled(streams, agent):
    body = f"""
    messages = [user("q")]
    if {streams}:
        with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
            choice = stream.current_completion_snapshot.choices[0] if list(stream) else None
    else:
        choice = ask(messages, tools=TOOLS)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "So:")
    assert json.loads(call.function.arguments) == {{"text": "007", "count": 2}}
    messages += [choice.message.model_dump(), {{"role": "tool", "tool_call_id": call.id, "content": "r<end>"}}]
    last = ask(messages, tools=TOOLS).message
    assert (last.content, last.reasoning_content) == ("Yes", "hm")
    return {{"reward": 0.5, "success": True, "tries": 3}}
    """
    batch, (first, second) = scripted(agent(body), REPEAT, "<think>hm</think>Yes")
    assert second == f"{first}{REPEAT}<end>/t:r<end>/a:"  # The template would write that call without its new lines.
    assert turns.continues(batch.inputs).tolist() == [False, True]
    assert batch.actions.reward.tolist() == [0, 0.5]
    assert batch.episodes.success.item()
    assert [batch.episodes.measures[key].item() for key in ("contexts", "info/tries")] == [1, 3]


def test_a_call_that_rewrites_or_was_cut_starts_a_new_row_of_the_same_episode(agent):
    body = """
    ask([user("q")])
    short = ask([user("summary")], max_tokens=2)
    stopped = ask([user("summary"), short.message, user("on")], stop="!")
    assert (short.message.content, short.finish_reason, stopped.message.content) == ("lo", "length", "no")
    return 1
    """
    batch, prompts = scripted(agent(body), "one", "long", "no!more")
    assert prompts == ["u:q<end>/a:", "u:summary<end>/a:", "u:summary<end>/a:lo<end>/u:on<end>/a:"]
    assert not turns.continues(batch.inputs).any()
    assert batch.episodes.num_decisions.tolist() == [3]
    assert batch.episodes.measures["contexts"].item() == 3


def test_a_bad_request_costs_nothing_and_an_endpoint_dies_with_its_episode(agent):
    body = """
    def refusal(call):
        try:
            call()
        except openai.APIStatusError as error:
            return error.message
    assert "n and logprobs" in refusal(lambda: ask([user("q")], n=2))
    assert "tool_choice" in refusal(lambda: ask([user("q")], tools=TOOLS, tool_choice="required"))
    assert "maximum context length" in refusal(lambda: ask([user("q" * 5000)]))
    if earlier := getattr(run, "earlier", None):
        assert "no open episode" in refusal(earlier.models.list)
    run.earlier = client
    return len(ask([user("q")]).message.content)
    """
    batch, _ = scripted(agent(body), "a", "bb", episodes=2, slots=1)
    assert batch.episodes.total_reward.tolist() == [1, 2]
    assert not batch.episodes.measures["cut_off"].any()


def test_a_harness_that_runs_out_of_turns_is_cut_off_and_still_trained_on(agent):
    batch, _ = scripted(agent('while True:\n    ask([user("q")])', "rollout.turns=2"), "a", "b")
    assert batch.episodes.num_decisions.tolist() == [2]
    assert (batch.episodes.flaw.item(), batch.episodes.measures["cut_off"].item()) == (Flaw.NONE, True)


def test_running_out_of_turns_pays_no_better_than_a_harnesss_penalty(agent):
    body = 'while ask([user("q")]).message.content == "on":\n    pass\nreturn -2'
    batch, _ = scripted(agent(body, "rollout.turns=1"), "end", "on", episodes=2, slots=1)
    assert batch.episodes.total_reward.tolist() == [-2, -2]


@pytest.mark.parametrize(("parallel", "calls", "contexts"), [(True, 2, 1), (False, 1, 2)])
def test_a_harness_that_takes_one_call_at_a_time_gets_the_first(parallel, calls, contexts, agent):
    body = f"""
    reply = ask([user("q")], tools=TOOLS, parallel_tool_calls={parallel}).message
    results = [{{"role": "tool", "tool_call_id": call.id, "content": "r"}} for call in reply.tool_calls]
    ask([user("q"), reply, *results], tools=TOOLS)
    return len(results)
    """
    batch, _ = scripted(agent(body), REPEAT + REPEAT.removeprefix("So:"), "done")
    assert batch.episodes.total_reward.item() == calls
    assert batch.episodes.measures["contexts"].item() == contexts


def test_only_the_refusal_itself_is_forgiven(agent):
    body = 'ask([user("q")])\ntry:\n    ask([user("r")])\nexcept openai.BadRequestError:\n    raise OSError("down")'
    batch, _ = scripted(agent(body, "rollout.turns=1"), "a")
    assert batch.episodes.flaw.item() == Flaw.FAILED


def test_harnesses_may_wait_for_one_another(agent):
    body = 'with SANDBOXES:\n    ask([user("q")])\n    ask([user("r")])\nreturn 1'
    batch, _ = scripted(agent(body, "env.timeout_s=5"), *"aaaaaaaa", episodes=4)
    assert batch.episodes.total_reward.tolist() == [1] * 4


def test_a_clients_retry_gets_the_reply_that_it_gave_up_on(agent, monkeypatch):
    act = Script.act

    async def slowly(*arguments):
        await asyncio.sleep(1.2)
        return await act(*arguments)

    monkeypatch.setattr(Script, "act", slowly)
    body = 'client = client.with_options(timeout=0.5, max_retries=5)\nreturn len(ask([user("q")]).message.content)'
    batch, _ = scripted(agent(body), "abc", "x")
    assert (batch.episodes.num_decisions.item(), batch.episodes.total_reward.item()) == (1, 3)


@pytest.mark.parametrize(("result", "success"), [(0, False), (None, True)])
def test_a_reward_function_reads_what_was_said_and_decides_success_only_alone(result, success, agent, tmp_path):
    (tmp_path / "own.py").write_text(
        "def seen(solution_str, messages):\n"
        "    return solution_str == 'act\\nnext\\n2' and [each['content'] for each in messages] == ['act', 'next', '2']"
    )
    body = 'ask([user("q")], stop="!")\nask([user("q"), dict(role="assistant", content="x"), user("next")])\n'
    settings = agent(f"{body}return {result}", f"reward.function={tmp_path / 'own.py'}:seen", "reward.processes=0")
    batch, _ = scripted(settings, "act!unseen", "2")
    assert (batch.episodes.total_reward.item(), batch.episodes.success.item()) == (1, success)


@pytest.mark.parametrize("placed", [[], pytest.param(["placement.env=cpu:1"], marks=pytest.mark.long)])
def test_no_transcript_holds_a_key_that_an_error_quotes(placed, agent, tmp_path, monkeypatch):
    monkeypatch.setenv("OWN", "hunter2-hunter2")
    settings = agent('ask([user("q")])\nif next(FIRST, 0):\n    raise OSError(key)\nreturn 1', "run.steps=0", *placed)
    (harness := tmp_path / "harness.py").write_text(harness.read_text().replace("endpoint):", "endpoint, key):"))
    train(tmp_path / "run", "text_grpo", *settings, "env.kwargs.key=${oc.env:OWN}", "rollout.max_new_tokens=2")
    stored = "".join(file.read_text(errors="replace") for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert "OSError" in stored
    assert "hunter2" not in stored


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("{}['key']", "KeyError: 'key'"),
        ("return 'good'", "returned 'good'"),
        ("time.sleep(30)", "env.timeout_s=1"),
    ],
)
def test_a_harness_that_fails_now_and_then_costs_only_its_group(fault, message, agent, caplog):
    body = 'ask([user("q")])\nif next(FIRST, 0):\n'
    body += f"    {fault}\nreturn 1"
    with caplog.at_level(logging.WARNING):
        batch, _ = scripted(agent(body, "env.timeout_s=1"), *"aaaa", episodes=4)
    assert batch.episodes.flaw.tolist() in ([Flaw.FAILED] * 2 + [Flaw.NONE] * 2, [Flaw.NONE] * 2 + [Flaw.FAILED] * 2)
    assert message in caplog.text


@pytest.mark.parametrize(
    ("body", "message"),
    [("raise SystemExit(3)", "exit"), ("return 1", "made no call"), ("1 / 0", r"(?s)harness.py.*ZeroDivisionError")],
)
def test_a_harness_that_never_works_ends_the_run_at_once(body, message, agent):
    with pytest.raises(RunError, match=message):
        scripted(agent(body), *"abcd", episodes=4)


def test_a_model_that_cannot_call_tools_is_refused_at_the_first_request_with_any(agent, tiny_model):
    with pytest.raises(UserError, match="never reads `tools`"):
        scripted(agent('ask([user("q")], tools=TOOLS)', f"policy.path={tiny_model}"))


@pytest.mark.parametrize("lag", [0, 1])
def test_it_trains_and_evaluates(lag, agent, tmp_path):
    settings = agent(TWO_TURNS, "rollout.max_new_tokens=3", f"run.max_lag={lag}", "run.save_every=1")
    lines = train(tmp_path / "run", "text_grpo", *settings)
    assert lines[1]["logprob_gap"] < 1e-5
    assert (lines[-1]["turns"], lines[-1]["contexts"], lines[-1]["eval/turns"]) == (2, 1, 2)
    assert not same(weights(tmp_path / "run", 1), weights(tmp_path / "run", 2))
    assert len(json.loads((tmp_path / "run/episodes/step_2/episode_0.json").read_text())["replies"]) == 2


@pytest.mark.parametrize(("name", "contexts"), [("play", 1), ("play_with_short_memory", 2)])
def test_the_examples_pay_for_the_word_that_the_hint_names(name, contexts, agent):
    def player(prompt):
        hint = prompt.partition("No. ")[2].partition(".")[0]
        return next(part for part in hint.split(",") if "not " not in part) + "<end>"

    settings = agent("pass", f"env.id={ROOT / 'examples/reasoning/word_game_agent.py'}:{name}")
    batch, _ = play(recipes.load("text_grpo", settings), player, episodes=4)
    assert batch.episodes.total_reward.tolist() == [1] * 4
    assert batch.episodes.measures["contexts"].tolist() == [contexts] * 4
