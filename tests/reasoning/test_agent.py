"""`env=agent`: harnesses that call the policy with the real OpenAI client."""

import json
import logging
import textwrap

import pytest

import tool_templates
from common import ROOT, same, train, weights
from scripted import in_turn, play
from triga import RunError, UserError
from triga.bad_values import Flaw
from triga.config import recipes
from triga_reasoning.model import turns

HEAD = """
import asyncio, json, pathlib, time
import openai

SHARED = openai.OpenAI(api_key="none", max_retries=0)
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


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("{}['key']", "KeyError: 'key'"),
        ("return 'good'", "returned 'good'"),
        ("time.sleep(30)", "env.timeout_s=1"),
    ],
)
def test_a_harness_that_fails_now_and_then_costs_only_its_group(fault, message, agent, caplog):
    body = f'if ask([user("q")]).message.content == "bad":\n    {fault}\nreturn 1'
    with caplog.at_level(logging.WARNING):
        batch, _ = scripted(agent(body, "env.timeout_s=1"), "a", "bad", "a", "a", episodes=4)
    assert batch.episodes.flaw.tolist() == [Flaw.FAILED] * 2 + [Flaw.NONE] * 2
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
def test_it_trains_and_evaluates_and_without_lag_repeats(lag, agent, tmp_path):
    settings = agent(TWO_TURNS, "rollout.max_new_tokens=3", f"run.max_lag={lag}", "run.save_every=1")
    lines = train(tmp_path / "run", "text_grpo", *settings)
    assert lines[1]["logprob_gap"] < 1e-5
    assert (lines[-1]["turns"], lines[-1]["contexts"], lines[-1]["eval/turns"]) == (2, 1, 2)
    assert not same(weights(tmp_path / "run", 1), weights(tmp_path / "run", 2))
    assert len(json.loads((tmp_path / "run/episodes/step_2/episode_0.json").read_text())["replies"]) == 2
    if not lag:
        train(tmp_path / "parts", "text_grpo", *settings, "run.steps=1")
        train(tmp_path / "parts", "text_grpo", *settings)
        assert same(weights(tmp_path / "run", 2), weights(tmp_path / "parts", 2))


@pytest.mark.parametrize(("name", "contexts"), [("play", 1), ("play_with_short_memory", 2)])
def test_the_examples_pay_for_the_word_that_the_hint_names(name, contexts, agent):
    def player(prompt):
        hint = prompt.partition("No. ")[2].partition(".")[0]
        return next(part for part in hint.split(",") if "not " not in part) + "<end>"

    settings = agent("pass", f"env.id={ROOT / 'examples/reasoning/word_game_agent.py'}:{name}")
    batch, _ = play(recipes.load("text_grpo", settings), player, episodes=4)
    assert batch.episodes.total_reward.tolist() == [1] * 4
    assert batch.episodes.measures["contexts"].tolist() == [contexts] * 4
