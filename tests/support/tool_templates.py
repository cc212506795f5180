"""A small chat template in each family's format of tool calls, and a reply in that format."""

from typing import NamedTuple

import transformers

from common import write_model, write_tokenizer

BAR = "\uff5c"
BEGIN, SEP, END = (f"<{BAR}tool▁{word}{BAR}>" for word in ("call▁begin", "sep", "call▁end"))
ALL_BEGIN, ALL_END = f"<{BAR}tool▁calls▁begin{BAR}>", f"<{BAR}tool▁calls▁end{BAR}>"
EACH = "{% for key, value in f.arguments | items %}"


class Format(NamedTuple):
    call: str
    """Jinja for the call `f`."""
    reply: str
    """A call of `repeat` with the text "007" and the count 2, after some thoughts where the format has them."""
    special: tuple[str, ...] = ()


FORMATS = {
    "hermes": Format(
        "<tool_call>{{ f | tojson }}</tool_call>",
        "<think>no <tool_call></think><tool_call>\n"
        '{"name": "repeat", "arguments": {"text": "007", "count": 2}}\n</tool_call>',
    ),
    "qwen3.5": Format(
        "<tool_call><function={{ f.name }}>"
        + EACH
        + "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>",
        "So:\n<tool_call>\n<function=repeat>\n<parameter=text>\n007\n</parameter>\n<parameter=count>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
    ),
    "glm": Format(
        "<tool_call>{{ f.name }}"
        + EACH
        + "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>",
        "<tool_call>repeat\n<arg_key>text</arg_key>\n<arg_value>007</arg_value>\n<arg_key>count</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call>",
    ),
    "llama": Format(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        '<|python_tag|>{"name": "repeat", "parameters": {"text": "007", "count": "2"}}',
        ("<|python_tag|>",),
    ),
    "deepseek v3": Format(
        ALL_BEGIN + BEGIN + "function" + SEP + "{{ f.name + '\n```json\n' + f.arguments }}\n```" + END + ALL_END,
        f'{ALL_BEGIN}{BEGIN}function{SEP}repeat\n```json\n{{"text": "007", "count": 2}}\n```{END}{ALL_END}',
        (BEGIN, SEP, END, ALL_BEGIN, ALL_END),
    ),
    "deepseek v3.1": Format(
        ALL_BEGIN + BEGIN + "{{ f.name }}" + SEP + "{{ f.arguments | tojson }}" + END + ALL_END,
        f'{ALL_BEGIN}{BEGIN}repeat{SEP}{{"text": "007", "count": 2}}{END}{ALL_END}',
        (BEGIN, SEP, END, ALL_BEGIN, ALL_END),
    ),
    "gpt-oss": Format(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
        "<|channel|>analysis<|message|>Twice.<|end|><|start|>assistant<|channel|>commentary to=functions.repeat "
        '<|constrain|>json<|message|>{"text": "007", "count": 2}',
        ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
    ),
}


def template(call):
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
        "{% for f in (m.tool_calls or []) | map(attribute='function') %}" + call + "{% endfor %}<end>/{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )


def write(folder, name="hermes"):
    """Write a tiny random model that has this format's template and tokens."""
    write_tokenizer(write_model(folder), template(FORMATS[name].call))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*FORMATS[name].special], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder
