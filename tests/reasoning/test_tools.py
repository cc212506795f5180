"""Episodes in which the model calls a tool."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tool_templates
from common import ROOT, same, train, weights, write_model, write_tokenizer
from scripted import in_turn, play
from triga import UserError
from triga.config import recipes
from triga_reasoning.env.problems import Problems
from triga_reasoning.model.tool_calls import Parsed, ToolCall, ToolFormat
from triga_reasoning.model.tool_formats import FORMATS

CALCULATOR = f"{ROOT / 'examples/reasoning/calculator.py'}:calculate"
TOOLS = '''
import asyncio, os, threading

def repeat(text: str, count: int) -> str:
    """Repeats.

    Args:
        text: What.
        count: How often.
    """
    return text * count

def hang() -> str:
    """Never returns."""
    threading.Event().wait()

def note(word: str, state: dict, row: dict) -> str:
    """Notes a word.

    Args:
        word: Which.
    """
    state.setdefault("words", []).append(word)
    return f"{state['words']} {row['answer']}"

def weather(state: str) -> str:
    """Tells the weather.

    Args:
        state: Such as Ohio.
    """
    return f"rain in {state}"

async def cancelled() -> str:
    """Awaits something that was cancelled."""
    raise asyncio.CancelledError(f"with {os.environ['SEARCH_API_KEY']}")

running = 0

async def crowd() -> str:
    """Counts the calls under way."""
    global running
    running += 1
    await asyncio.sleep(0.01)
    running -= 1
    return str(running + 1)

def noted(tool_state):
    return len(tool_state["words"])
'''


def call(name="calculate", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (file := tmp_path_factory.mktemp("tools") / "tools.py").write_text(TOOLS)
    return file


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    model = tool_templates.write(tmp_path_factory.mktemp("hermes"))
    return [f"policy.path={model}", f"tools=['{CALCULATOR}']", "rollout.turns=3"]


@pytest.fixture
def scripted(text, settings):
    """Gives the batch and the prompts of a model that says these things in turn."""

    def run(turns, *overrides, **options):
        config = recipes.load(str(text), [*settings, "reward.function=null", "rollout.max_new_tokens=600", *overrides])
        return play(config, in_turn(*(f"{turn}<end>" for turn in turns)), **options)

    return run


def replies_in(prompt):
    return [part.removeprefix("t:") for part in prompt.split("<end>/") if part.startswith("t:")]


def test_a_tools_reply_is_in_the_next_prompt_and_never_in_the_loss(scripted):
    turns = [f"Let me see. {call(expression='1/3 - 1/3')}", "It is \\boxed{0}."]
    batch, (first, second) = scripted(turns)
    assert first == "calculate;u:train <end>/a:"
    assert second == f"{first}{turns[0]}<end>/t:0<end>/a:"
    assert batch.actions.num_tokens.tolist() == [len(turn) + 1 for turn in turns]
    assert len(batch.tokens.logprob) == batch.episodes.length.item() == sum(map(len, turns)) + 2
    assert batch.actions.reward.tolist() == [0, 1]
    assert batch.episodes.measures["turns"].item() == 2


@pytest.mark.parametrize("name", tool_templates.FORMATS)
def test_a_call_runs_in_each_format_with_its_numbers_as_numbers(name, scripted, own, tmp_path):
    reply, model = tool_templates.FORMATS[name].reply, tool_templates.write(tmp_path, name)
    batch, (first, second) = scripted([reply, "Done."], f"policy.path={model}", f"tools=['{own}:repeat']")
    assert second == f"{first}{reply}<end>/t:007007<end>/a:"
    assert [batch.episodes.measures[key].item() for key in ("tool/calls", "tool/errors")] == [1, 0]


@given(st.sampled_from([*FORMATS]), st.data())
def test_any_reply_can_be_parsed(name, data):
    replies = [each.reply for each in tool_templates.FORMATS.values()]
    pieces = st.builds(
        lambda text, start, size: text[start : start + size], st.sampled_from(replies), *[st.integers(0, 150)] * 2
    )
    parsed = ToolFormat(FORMATS[name]).parse("".join(data.draw(st.lists(pieces | st.text(max_size=3), max_size=4))))
    assert isinstance(parsed.content, str)
    assert all(isinstance(name, str) and isinstance(arguments, dict | None) for name, arguments in parsed.calls)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("Qwen3.5", "<function=f><parameter=a>1</parameter><parameter=b>2</function>"),
        ("Qwen3.5", "<function=f><parameter=a>1<parameter=b>2</parameter></function>"),
        ("Qwen3.5", "<function=f><parameter=a>1</parameter></function><function=g></function>"),
        ("Qwen3.5", '{"name": "f", "arguments": {"a": 1}}'),
        ("GLM", "f<arg_key>a</arg_key><arg_value>1<arg_key>b</arg_key><arg_value>2</arg_value>"),
        ("GLM", 'f {"a": 1}'),
        ("Hermes and Qwen3", '{"name": "f", "parameters": {"a": 1}}'),
    ],
)
def test_a_malformed_call_never_runs_with_other_arguments_and_costs_no_other_call(name, body):
    sound = tool_templates.FORMATS[name.split()[0].lower()].reply
    malformed, other = ToolFormat(FORMATS[name]).parse(f"<tool_call>{body}</tool_call>{sound}").calls
    assert malformed.arguments is None
    assert (other.name, other.arguments["text"]) == ("repeat", "007")


def test_thoughts_and_an_answer_are_told_apart():
    harmony = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    assert ToolFormat(FORMATS["gpt-oss"]).parse(harmony) == Parsed("Yes.", "Hm.", [])
    assert ToolFormat().parse("<think>Hm.</think>\n\nYes.") == Parsed("Yes.", "Hm.", [])
    assert ToolFormat(FORMATS["Llama 3"]).parse('{"name": "Ada"}') == Parsed('{"name": "Ada"}', "", [])


@pytest.mark.parametrize("reply", ["a<end>b", "a<e<end>nd>b", "a<tu<e<pad>nd>rn>b", "a<e<e<turn>nd>nd>b"])
def test_no_reply_can_end_a_turn_however_its_special_tokens_are_nested(reply, text, settings):
    prompts = Problems(recipes.load(str(text), settings), 1)._prompts
    sneaky, plain = (prompts.after_reply({}, [{"role": "tool", "content": text}], 1).tolist() for text in (reply, "ab"))
    assert sneaky == plain


def test_turns_run_out_and_a_tool_cannot_answer_for_the_model(scripted, own):
    leak = "<tool_call>" + '{"name": "repeat", "arguments": {"text": "\\u005cbox\\u0065d{0}", "count": 1}}</tool_call>'
    batch, prompts = scripted([leak] * 4, f"tools=['{own}:repeat']")
    assert batch.actions.reward.tolist() == [0, 0, 0]
    assert batch.episodes.measures["no_answer"].item()
    assert prompts[1].endswith("t:\\boxed{0}<end>/a:")


def test_whatever_goes_wrong_in_a_call_is_a_reply_and_is_counted(scripted, own):
    cases = {
        call(expression="(3 + 4.5) * -2"): "-15",
        call(expression="1/0"): "error: ZeroDivisionError",
        call(expression="9**9**9"): "error: ValueError: only numbers",
        call(expression="__import__('os')"): "error: ValueError: only numbers",
        call("python"): "error: there is no such tool. There are: calculate, hang, repeat.",
        "<tool_call>{</tool_call>": "error: the call cannot be read.",
        call("hang"): "error: no reply after 0.2 s.",
        call("repeat", text="a", count=90): f"{'a' * 80} [cut]",
        call(expression="1"): "error: a turn may make 8 calls.",
    }
    tools = f"tools=['{CALCULATOR}','{own}:hang','{own}:repeat']"
    limits = ["rollout.tool_timeout_s=0.2", "rollout.tool_reply_chars=80", "rollout.max_new_tokens=100"]
    batch, prompts = scripted([f"<think>{call(expression='7')}</think>{' '.join(cases)}", "."], tools, *limits)
    replies = zip(replies_in(prompts[1]), cases.values(), strict=True)
    assert [reply[: len(start)] for reply, start in replies] == [*cases.values()]
    counts = {"calls": 9, "errors": 7, "calculate/calls": 4, "calculate/errors": 3, "hang/errors": 1}
    assert {name: batch.episodes.measures[f"tool/{name}"].item() for name in counts} == counts


def test_the_model_reads_a_tools_own_cancellation_but_no_key(scripted, own, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "sk-of-a-tool")
    _, prompts = scripted([call("cancelled"), "."], f"tools=['{own}:cancelled']")
    assert replies_in(prompts[1]) == ["error: CancelledError: with ${oc.env:SEARCH_API_KEY}"]


def test_a_tool_has_its_episodes_own_state_and_row(scripted, own):
    first = call("note", word="a") + call("note", word="b", state={}) + call("weather", state="Ohio")
    overrides = [f"tools=['{own}:note','{own}:weather']", f"reward.function={own}:noted", "rollout.group_size=2"]
    batch, prompts = scripted([first, call("note", word="c"), ".", "."], *overrides, episodes=2)
    assert replies_in(prompts[1]) == ["['a'] 0", "['a', 'b'] 0", "rain in Ohio"]
    assert replies_in(prompts[3]) == ["['c'] 0"]
    assert batch.episodes.total_reward.tolist() == [2, 1]


def test_no_more_calls_run_at_once_than_is_set(scripted, own):
    overrides = [f"tools=['{own}:crowd']", "rollout.tool_concurrency=3"]
    _, prompts = scripted([call("crowd") * 4] * 2 + ["."] * 2, *overrides, episodes=2)
    assert max(int(reply) for prompt in prompts for reply in replies_in(prompt)) == 3


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_episodes_of_unequal_turns_train(algorithm, text, settings, tmp_path, monkeypatch):
    parse = ToolFormat.parse

    def by_vowels(self, reply, schemas):  # a random model spells out no call, so a vowel stands for one
        if "find_page" in reply:
            return parse(self, reply, schemas)
        return Parsed("", "", [ToolCall("calculate", {"expression": "42"})] * any(v in reply for v in "aeiouAEIOU"))

    monkeypatch.setattr(ToolFormat, "parse", by_vowels)
    own = [f"algorithm={algorithm}", "rollout.max_new_tokens=80", "rollout.groups=4", "run.eval_every=0"]
    lines = train(tmp_path / "run", text, *settings, *own)
    assert 1 < np.mean([line["turns"] for line in lines]) < 3
    assert all(line["logprob_gap"] < 1e-5 for line in lines)
    assert not same(weights(tmp_path / "run", 1), weights(tmp_path / "run", 2))


def test_tools_and_thinking_need_a_template_that_can_show_them(text, settings, tmp_path):
    (tmp_path / "bare.py").write_text("def tool(x): return x")
    hermes = tool_templates.template(tool_templates.FORMATS["hermes"].call)
    templates = {
        r"writes a call as '\[find_page\]'": tool_templates.template("[{{ f.name }}]"),
        "writes no `tool_calls`": tool_templates.template("<tool_call>"),
        "shows no tool's reply": hermes.replace("m in messages", "m in messages if m.role != 'tool'"),
    }
    refusals = {
        (*settings[1:],): "tools needs a chat template that reads `tools`",
        ("policy.thinking=false",): "reads `enable_thinking`",
        (*settings[:2],): "rollout.turns of 2 or more",
        (*settings, f"tools=['{tmp_path}/bare.py:tool']"): "needs type hints",
    }
    for number, (message, template) in enumerate(templates.items()):
        write_tokenizer(write_model(tmp_path / str(number)), template)
        refusals[*settings, f"policy.path={tmp_path / str(number)}"] = message
    for overrides, message in refusals.items():
        with pytest.raises(UserError, match=message):
            Problems(recipes.load(str(text), overrides), 1)
