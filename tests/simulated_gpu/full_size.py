"""The GPU benchmark's own work, through the engine and the trainer, on published sizes with no weights."""

import json
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
import work
from gpu import checkpoints, ours_text, ours_vla, shapes, workload
from gpu.job import Job

import tiny_groot
from triga.training import self_check
from triga.training.memory.fit import MemoryFit
from triga_embodied.vla.groot import model as groot
from triga_embodied.vla.pi0.model import Pi0
from triga_embodied.vla.smolvla import sizes as smolvla_sizes
from triga_embodied.vla.smolvla.smolvlm import SmolVLM
from triga_reasoning.model import loading

QWEN = transformers.Qwen2Config(**shapes.qwen(False), tie_word_embeddings=True)
MOONLIGHT = transformers.DeepseekV3Config(
    **shapes._decoder(width=2048, inner=11264, depth=2, heads=16, kv_heads=16, vocabulary=163840),
    **{"q_lora_rank": None, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    **{"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408},
)
DECODED_TOKENS = 9


def write_hollow_weights(job, tensor_shapes):
    """Write a safetensors file that is a header and a hole, and so takes no disk."""
    header, end = {}, 0
    for name, shape in tensor_shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(job.model, "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def write_pi05(job):
    checkpoints.pi0(job)
    write_hollow_weights(job, checkpoints._tensor_shapes(Pi0, "libero_grpo_pi05", Path(job.model)))


def write_smolvlm(job):
    backbone = smolvla_sizes._SMOLVLM2_500M
    transformers.AutoTokenizer.from_pretrained(work.MODEL).save_pretrained(job.model)
    Path(job.model, "config.json").write_text(json.dumps(backbone))
    with torch.device("meta"):
        tensors = SmolVLM(smolvla_sizes.read({}, backbone)).state_dict()
    write_hollow_weights(job, {name: tensor.shape for name, tensor in tensors.items()})


def write_groot(job):
    folder = Path(job.model)
    tiny_groot.write_files(folder, {"model_name": str(tiny_groot.write_backbone(folder / "qwen", full_size=True))})

    class Unread(groot.Groot):
        def _read_as_built(self):
            pass

    shapes = checkpoints._tensor_shapes(Unread, "libero_grpo_groot", folder)
    for name, table in groot._TABLES.items():
        shapes[table] = (32, *reversed(shapes.pop(name)))
    write_hollow_weights(job, {groot._published_name(name): shape for name, shape in shapes.items()})


def write_language_model(config, job):
    config.save_pretrained(job.model)
    transformers.AutoTokenizer.from_pretrained(work.MODEL).save_pretrained(job.model)
    write_hollow_weights(job, {})


def act(recipe, rows, job):
    ours_vla._act(job, ours_vla._load_config(job, *recipe), rows)


def update(recipe, rows, job, epochs=1):
    ours_vla._update(job, recipe, rows, epochs)


def decode(job):
    job.overrides.append(f"rollout.max_new_tokens={DECODED_TOKENS}")
    ours_text.decode(job)


class Model(NamedTuple):
    write: Callable
    rows: dict[str, Callable]
    """Its work, by the title of each row."""
    settings: tuple[str, ...] = ()


KEPT, RECOMPUTED = "trainer.gradient_checkpointing=false", "trainer.gradient_checkpointing=true"
PI05 = ("libero_ppo_pi05", "policy.state_in_prompt=true")
SMOLVLA = ("libero_ppo_smolvla",)
GROOT = ("libero_grpo_groot", "algorithm=ppo", "rollout.group_size=1", "algorithm.credit=decision")
MODELS = {
    "oft": Model(
        checkpoints.openvla,
        {
            "OFT, acting on 64": partial(act, ours_vla.OFT, 64),
            "OFT, acting on 8": partial(act, ours_vla.OFT, 8),
            "OFT with LoRA, updating on 8": partial(update, ours_vla.OFT, 8),
        },
        (KEPT,),
    ),
    "openvla": Model(
        checkpoints.openvla,
        {
            "OpenVLA, acting on 8": partial(act, ours_vla.OPENVLA, 8),
            "OpenVLA with LoRA, updating on 2 with recomputation": partial(update, ours_vla.OPENVLA, 2),
        },
        (RECOMPUTED,),
    ),
    "pi0": Model(
        checkpoints.pi0,
        {
            "π0, acting on 1": partial(act, ours_vla.PI0, 1),
            "π0, acting on 64": partial(act, ours_vla.PI0, 64),
            "π0's expert, 4 epochs on 8": partial(update, ours_vla.PI0, 8, epochs=4),
        },
        (KEPT,),
    ),
    "pi05": Model(write_pi05, {"π0.5's expert, updating on 8": partial(update, PI05, 8)}, (RECOMPUTED,)),
    "smolvla": Model(write_smolvlm, {"SmolVLA's expert, updating on 8": partial(update, SMOLVLA, 8)}, (KEPT,)),
    "groot": Model(
        write_groot,
        {"GR00T, acting on 8": partial(act, GROOT, 8), "GR00T's head, updating on 8": partial(update, GROOT, 8)},
        (KEPT,),
    ),
    "qwen2": Model(
        partial(write_language_model, QWEN),
        {
            f"1.5B, reading 128 prompts and decoding {DECODED_TOKENS} tokens": decode,
            "1.5B, updating on 8 short rows": partial(ours_text.train, completion_tokens=256),
            "1.5B, updating on 8 long rows": partial(ours_text.train, completion_tokens=2048),
        },
        (KEPT,),
    ),
    "moonlight": Model(
        partial(write_language_model, MOONLIGHT),
        {
            f"Two of Moonlight's layers, decoding {DECODED_TOKENS} tokens": decode,
            "Two of Moonlight's layers, updating with recomputation": partial(ours_text.train, completion_tokens=256),
        },
        (RECOMPUTED,),
    ),
}


def count(gpu, name, overrides=()):
    """Yield each of a model's rows, with what its second call launched, moved and waited for."""

    def call_twice(calls, prepare, timed):
        for _ in range(2):
            given = prepare(workload.Call(0, False, 0))
            gpu.totals.clear()
            gpu.waits.clear()
            timed(given)

    ours_vla.time_calls = ours_text.time_calls = call_twice
    checkpoints._write_weights = write_hollow_weights
    load = loading.load
    loading.load = lambda config, dtype, meta_init: load(config, dtype, meta_init=True)
    self_check.acting = self_check.training = lambda *args, **kwargs: True  # There are no numbers to compare.
    MemoryFit.graph_bytes = math.inf  # Nor is memory counted.
    model = MODELS[name]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        model.write(Job(folder, scratch, False, [], {}))
        for title, run in model.rows.items():
            with gpu:
                run(Job(folder, scratch, False, [*model.settings, "trainer.microbatch_tokens=20000", *overrides], {}))
            yield title, {**gpu.totals, "waits": dict(gpu.waits)}
