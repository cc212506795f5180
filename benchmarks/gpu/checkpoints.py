"""Checkpoints with random weights in bfloat16. Each public function fills the folder `job.model`."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import sentencepiece
import tokenizers
import torch
import transformers
import work
from safetensors.torch import save_file

from gpu import shapes, workload
from gpu.frames_env import libero_spec
from gpu.job import Job
from triga.config import recipes
from triga.device import Compute
from triga_embodied.vla.openvla.model import OpenVLA
from triga_embodied.vla.pi0.model import Pi0


def openvla(job: Job) -> None:
    """Write the checkpoint that OpenVLA and OFT both load."""
    folder = Path(job.model)
    shape = shapes.openvla(job.tiny)
    towers = [
        {"embed_dim": tower.width, "depth": tower.depth, "num_heads": tower.heads}
        for tower in (shape.dino, shape.siglip)
    ]
    (folder / "config.json").write_text(json.dumps({"text_config": shape.llama, "timm_model_kwargs": towers}))
    colours = {"mean": [0.5] * 3, "std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps({"tvf_normalize_params": [colours, colours]}))

    # Only a prompt's length matters. Four characters make a token, which is about Llama's rate.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"[\s\S]{1,4}"), "isolated")
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_weights(job, _tensor_shapes(OpenVLA, "libero_grpo_openvla", folder))


def pi0(job: Job) -> None:
    """Write π0, with a tokenizer that makes about one token of each word in the instructions."""
    folder = Path(job.model)
    (folder / "config.json").write_text(json.dumps(shapes.pi0(job.tiny)))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(workload.WORDS),
            model_writer=file,
            model_type="bpe",
            vocab_size=512,
            hard_vocab_limit=False,
            byte_fallback=True,
            minloglevel=2,
        )
    _write_weights(job, _tensor_shapes(Pi0, "libero_grpo_pi0", folder))


def qwen(job: Job) -> None:
    """Write Qwen2.5-1.5B's shape, with the tokenizer that the CPU benchmarks use."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.MODEL)
    config = transformers.Qwen2Config(
        **shapes.qwen(job.tiny),
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    with torch.device(job.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(job.model)
    tokenizer.save_pretrained(job.model)


def _tensor_shapes(family: Any, recipe: str, folder: Path) -> dict[str, torch.Size]:
    """Build the network on `meta`, without loading it, to find what its checkpoint must hold."""

    class Unloaded(family):
        def load(self, compute: Compute) -> None:
            pass

    config = recipes.load(recipe, [f"policy.path={folder}", "policy.statistics=unit"])
    compute = Compute(torch.device("meta"), torch.float32)
    network = Unloaded(config.policy, config, libero_spec(config), SimpleNamespace(folder=folder), compute)
    return {name: tensor.shape for name, tensor in network.state_dict().items() if not name.startswith("robot.")}


def _write_weights(job: Job, tensor_shapes: dict[str, torch.Size]) -> None:
    torch.manual_seed(0)
    tensors = {}
    for name, shape in tensor_shapes.items():
        is_norm_gain = len(shape) == 1 and name.endswith("weight")
        adds_one_itself = name.startswith("paligemma") and "vision_tower" not in name  # Gemma's norms do.
        mean = 1.0 if is_norm_gain and not adds_one_itself else 0.0
        values = mean + 0.02 * torch.randn(shape, device=job.device)
        tensors[name] = values.bfloat16().cpu()
    save_file(tensors, Path(job.model, "model.safetensors"))
