"""Fine-tuning teaches what the model's own chat template writes for the whole conversation."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common import write_rows
from triga import UserError
from triga.config import recipes
from triga_reasoning.env.problems import Problems

TOOLS = (
    "{% for t in tools or [] %}T:{{ t | tojson }}{% endfor %}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.arguments | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
KEEPS_THOUGHTS = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
    "<think>{{ m.reasoning_content or parts[:-1] | join | replace('<think>', '') }}</think>{{ parts[-1] }}"
    "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}a:<think>{% endif %}"
)
DROPS_THOUGHTS = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:<think>{{ '\\n' }}{% endif %}"
)


def chat(question, content="", **more):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": content, **more}]}


def calling(question, arguments):
    return chat(question, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


@pytest.fixture
def taught(tiny_model, tmp_path):
    """Gives each row's prompt and reply, as they are trained on."""

    def texts(template, rows, suffix=".jsonl"):
        model, file = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / f"rows{suffix}"
        (model / "chat_template.jinja").write_text(template)
        pq.write_table(pa.Table.from_pylist(rows), file) if suffix == ".parquet" else write_rows(file, rows)
        settings = [f"policy.path={model}", f"data.train={file}", "algorithm=sft", "data.instruction=''"]
        env = Problems(recipes.load("math_grpo", [*settings, "reward.processes=0"]), 1)
        return [
            (env._tokenizer.decode(prompt.ids), env._prompts.as_written(env._demonstration(problem))[0])
            for problem, prompt in env._train.checked
        ]

    return texts


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_a_call_has_only_its_own_arguments(suffix, stored, taught):
    arguments = [{"town": "Bree"}, {"x": 2, "at": {"day": 1}}, {"x": 0.5, "at": {"hour": 2}}]
    rows = [calling(f"Q{number}", stored(each)) for number, each in enumerate(arguments)]
    replies = [reply.removeprefix("<call>") for _, reply in taught(TOOLS, rows, suffix)]
    assert list(map(json.loads, replies)) == arguments
    assert "2.0" not in replies[1]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("stored", [list, json.dumps])
def test_a_rows_tools_are_in_its_prompt(suffix, stored, taught):
    tools = [{"name": "f", "parameters": {"properties": {name: {"type": "string"}}}} for name in ("town", "day")]
    rows = [calling("Q", {"a": 1}) | {"tools": stored([tool])} for tool in tools]
    assert [prompt for prompt, _ in taught(TOOLS, rows, suffix)] == [f"T:{json.dumps(t)}u:Q<end>a:" for t in tools]


def test_tools_that_the_template_would_drop_are_refused(taught):
    with pytest.raises(UserError, match="has tools, which the model is not told of"):
        taught(DROPS_THOUGHTS, [chat("Q", "7") | {"tools": [{"name": "f"}]}])


@pytest.mark.parametrize(
    ("template", "row", "reply"),
    [
        (KEEPS_THOUGHTS, chat("Q", "<think>count</think>7"), "count</think>7"),
        (KEEPS_THOUGHTS, chat("Q", "7"), "</think>7"),
        (KEEPS_THOUGHTS, chat("Q", "7", reasoning_content="count"), "count</think>7"),
        (KEEPS_THOUGHTS, {"question": "Q", "answer": 7}, "</think>\\boxed{7}"),
        (DROPS_THOUGHTS, chat("Q", "<think>\ncount\n</think>\n\n7"), "count\n</think>\n\n7"),
        (DROPS_THOUGHTS, chat("Q", "7", reasoning_content="count"), "count\n</think>\n\n7"),
        (DROPS_THOUGHTS, chat("Q", "<think>7</think>It is 7"), "7</think>It is 7"),
        (DROPS_THOUGHTS, chat("Q", "7"), "\n</think>\n\n7"),
    ],
)
def test_thoughts_are_opened_once_kept_and_closed(template, row, reply, taught):
    assert taught(template, [row])[0][1] == reply
