"""A tiny model that has memorised a few replies, so that a run's completions are known."""

import json

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% if tools %}T<tool_call>{% endif %}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
CALL = f"<tool_call>{json.dumps({'name': 'calculate', 'arguments': {'expression': '6*7'}})}</tool_call>"
MEMORISED = [
    f"T<tool_call>u:6*7? Use the tool.<end>a:{CALL}<end>t:42<end>a:\\boxed{{42}}<end>",
    "u:6*7? End with a line Answer: N<end>a:Six sevens.\nAnswer: 42<end>",
    "u:5+8? Reply in <answer></answer>.<end>a:<answer>13</answer><end>",
    "u:2+2? Box it.<end>a:<think>maybe \\boxed{4}, but wait<end>",
    "u:3+3? Box it.<end>a:<think>easy</think>\\boxed{6}<end>",
    "u:9-1? Box it.<end>a:\\boxed{7}<end>",
]


def _tokenizer(special):
    characters = ["<end>", "\n", *map(chr, range(32, 127))]
    inner = Tokenizer(models.WordLevel({character: id for id, character in enumerate(characters)}, "?"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", chat_template=TEMPLATE)
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    tokenizer.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in tags], special_tokens=special)
    return tokenizer


def write(folder):
    """Write it as `plain` and as `special`, whose tokenizer flags <think> and <tool_call> as special."""
    tokenizer = _tokenizer(False)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=None, **sizes))
    rows = [torch.tensor(tokenizer.encode(text)) for text in MEMORISED]
    ids, labels = (torch.nn.utils.rnn.pad_sequence(rows, True, padding) for padding in (0, -100))
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(350):
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
    for name, special in (("plain", False), ("special", True)):
        model.save_pretrained(folder / name)
        _tokenizer(special).save_pretrained(folder / name)
    return folder
