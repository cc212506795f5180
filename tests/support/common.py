"""What the tests share: tiny language models, and ways to run and read a run."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import walk  # noqa: F401  registers env=walk
from triga.cli import commands
from triga.config.algorithm import PRESETS

ROOT = Path(__file__).parents[2]
VARYING_REWARD = f"reward.function={ROOT / 'examples/reasoning/own_reward.py'}:reward"

ON_POLICY = {name: preset for name, preset in PRESETS.items() if preset.family in ("policy gradient", "imitation")}
"""The presets that train any policy, with no teacher and no replay buffer."""

SPECIAL = ["<pad>", "<end>", "<turn>"]
CHARACTERS = [chr(code) for code in range(32, 127)] + ["\n"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
LLAMA_LIKE = SIZES | {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
QWEN3_5 = (
    LLAMA_LIKE
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
)
ARCHITECTURES = {
    "llama": LLAMA_LIKE,
    "qwen2": LLAMA_LIKE,
    "qwen3": LLAMA_LIKE,
    "mistral": LLAMA_LIKE | {"sliding_window": 4},
    "gemma2": LLAMA_LIKE | {"sliding_window": 4, "final_logit_softcapping": 2.0},
    "qwen3_moe": LLAMA_LIKE | {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
    "deepseek_v3": SIZES  # also Moonlight's
    | {"intermediate_size": 48, "moe_intermediate_size": 16, "num_key_value_heads": 2, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "q_lora_rank": None}
    | {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    "qwen3_5_text": QWEN3_5,  # linear attention between full ones
    "gpt2": SIZES,  # learned positions, and dropout
    "bloom": SIZES,  # ALiBi, and no position ids
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},  # no attention at all
}
QWEN = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN |= {"model_type": "qwen3", "num_hidden_layers": 36, "head_dim": 128, "vocab_size": 151936}
MIXTURE = QWEN | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_key_value_heads": 4, "num_hidden_layers": 48}
MIXTURE |= {"num_experts": 128, "moe_intermediate_size": 768, "num_experts_per_tok": 8}
"""The configs of Qwen3-8B and Qwen3-30B-A3B, for plans that read no weights."""

TEMPLATE = "{% for m in messages %}{{ m.content }}<turn>{% endfor %}{% if add_generation_prompt %}A:{% endif %}"


def write_tokenizer(folder, template=TEMPLATE):
    """One that has a token for each character. Returns the ids that a model's config needs."""
    vocabulary = {token: index for index, token in enumerate(SPECIAL + CHARACTERS)}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<end>",
        pad_token="<end>",
        extra_special_tokens=SPECIAL,
        chat_template=template,
    )
    tokenizer.save_pretrained(folder)
    return {"vocab_size": len(vocabulary), "eos_token_id": 1, "pad_token_id": 1, "bos_token_id": None}


def write_model(folder, architecture="llama", *, sizes=(), dtype=torch.float32, shard="1GB", **generation):
    ids = write_tokenizer(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **ids, **ARCHITECTURES[architecture] | dict(sizes))
    )
    model.generation_config.update(**generation)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(folder, recipe, *overrides):
    commands.train(str(recipe), [f"run.dir={folder}", *overrides])
    return metrics(folder)


def triga(*arguments, **options):
    """The command, in a process of its own."""
    command = [sys.executable, "-m", "triga", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)


def metrics(folder):
    """Each line, without what varies with the clock."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if not key.startswith(("time/", "perf/"))} for line in lines]


def weights(folder, step, name="policy"):
    return load_file(folder / f"checkpoints/step_{step}/{name}.safetensors")


def trace(folder):
    """Each worker's spans. Those on one track never overlap, as Perfetto requires."""
    events = json.loads((folder / "trace.json").read_text())
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans, ends = {}, {}
    for span in sorted((event for event in events if event["ph"] == "X"), key=lambda span: span["ts"]):
        assert span["ts"] >= ends.get((span["pid"], span["tid"]), 0) - 2
        ends[span["pid"], span["tid"]] = span["ts"] + span["dur"]
        spans.setdefault(names[span["pid"]], []).append(span)
    return spans


def printed_placements(table):
    """From the output of `triga plan`, each worker's node and its GPUs there."""

    def expand(text):
        bounds = (part.split("-") for part in text.split(","))
        return [n for bound in bounds for n in range(int(bound[0]), int(bound[-1]) + 1)]

    by_role = {}
    for row in table.split("\n\n")[1].splitlines()[1:]:
        role, ranks, nodes, gpus, count = re.split(r"  +", row)
        places = [""] * int(count) if gpus == "cpu" else [",".join(map(str, expand(part))) for part in gpus.split()]
        for rank, placed in zip(expand(ranks), itertools.product(expand(nodes), places), strict=True):
            by_role[f"{role} {rank}"] = list(placed)
    return by_role


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def contents(folder):
    """Every file's bytes, to show that nothing has changed."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
