"""Tiny random checkpoints of the published VLAs, in their authors' layouts, for LIBERO's state and actions."""

import json
from types import SimpleNamespace

import numpy as np
import sentencepiece
import tokenizers
import torch
from safetensors.torch import save_file

import tiny_groot
import vlas
from smolvlm import WORDS
from triga.config import recipes
from triga.device import Compute
from triga_embodied.vla.checkpoints import statistics
from triga_embodied.vla.checkpoints.checkpoint import SEPARATE
from triga_embodied.vla.groot import model as groot
from triga_embodied.vla.openvla.model import OpenVLA
from triga_embodied.vla.openvla.oft import OFT
from triga_embodied.vla.pi0.model import Pi0

LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
TOWERS = [{"embed_dim": 16, "depth": 3, "num_heads": 2}, {"embed_dim": 24, "depth": 3, "num_heads": 2}]
GEMMA = {"depth": 2, "num_heads": 4, "num_kv_heads": 1, "head_dim": 16}
SIGLIP = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def write(root):
    """Fill a folder that `vlas.tiny` can take in place of the reference data."""
    writers = {"openvla": _write_openvla, "openvla_oft": _write_openvla, "pi0": _write_pi0, "pi05": _write_pi0}
    for family, writer in (writers | {"groot": _write_groot}).items():
        folder = root / "vla" / family / "checkpoint"
        folder.mkdir(parents=True)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            writer(root, family, folder)
    return root


def _write_openvla(root, family, folder):
    (folder / "config.json").write_text(json.dumps({"text_config": LLAMA, "timm_model_kwargs": TOWERS}))
    colours = [{"mean": [0.48, 0.46, 0.41], "std": [0.23] * 3}, {"mean": [0.5] * 3, "std": [0.5] * 3}]
    (folder / "preprocessor_config.json").write_text(json.dumps({"tvf_normalize_params": colours}))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    texts = [*WORDS, "In: What action should the robot take to ?\nOut:"]
    tokenizer.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer.save(str(folder / "tokenizer.json"))
    figures = _statistics()
    figures["action"] |= {"mask": [True] * 6 + [False]}
    statistics.write_openvla(folder, "bridge_orig", figures)  # That of pretraining stays in config.json.
    statistics.write_openvla(folder, "libero_spatial_no_noops", figures)

    tensors = _random_tensors(root, family, *((OFT, *vlas.L1) if family == "openvla_oft" else (OpenVLA,)))
    for module in SEPARATE if family == "openvla_oft" else ():
        own = [name for name in tensors if name.startswith(module)]
        head = {name.replace(module, "module"): tensors.pop(name) for name in own}
        torch.save(head, folder / f"{module}--100_checkpoint.pt")
    save_file(tensors, folder / "model.safetensors")


def _write_pi0(root, family, folder):
    sizes = {"paligemma": GEMMA | {"width": 48, "mlp_dim": 96}, "action_expert": GEMMA | {"width": 32, "mlp_dim": 64}}
    config = {"dimensions": sizes | {"vision": SIGLIP, "vocab_size": 400}}
    (folder / "config.json").write_text(json.dumps(config))
    with (folder.parent / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 400, "hard_vocab_limit": False, "byte_fallback": True}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(WORDS), model_writer=file, minloglevel=2, **options
        )
    figures = _statistics()
    place = folder / "assets/physical-intelligence/libero"
    place.mkdir(parents=True)
    entry = {"actions": figures["action"], "state": figures["state"]}
    (place / "norm_stats.json").write_text(json.dumps({"norm_stats": entry}))
    save_file(_random_tensors(root, family, Pi0), folder / "model.safetensors")


def _write_groot(root, family, folder):
    config = tiny_groot.network(tiny_groot.write_backbone(folder.parent / "qwen"))
    tiny_groot.write_files(folder, config)
    tensors = _random_tensors(root, family, groot.Groot)
    save_file(as_nvidia_stores(tensors, config["max_num_embodiments"]), folder / "model.safetensors")


def as_nvidia_stores(tensors, embodiments):
    """Give GR00T's tensors their published names, with a table of different rows for each embodiment's layer."""
    for name, table in groot._TABLES.items():
        row = tensors.pop(name).t()
        tensors[table] = torch.stack([row.roll(shift, -1) for shift in range(embodiments)])
    return {groot._published_name(name): tensor for name, tensor in tensors.items()}


def _statistics():
    rng = np.random.default_rng(0)
    actions = rng.normal(rng.uniform(-0.2, 0.2, 7), 0.25, (200, 7))
    actions[:, -1] = actions[:, -1] > 0
    return {"action": statistics.measure(actions), "state": statistics.measure(rng.normal(0, 0.4, (200, 8)))}


def _random_tensors(root, family, network, *settings):
    """Build the network without loading it, to find what its checkpoint must hold."""

    class Unloaded(network):
        def load(self, compute):
            pass

        def _read_as_built(self):
            pass

    config = recipes.build(f"libero_grpo_{family}", [*vlas.tiny(root, family), "policy.statistics=unit", *settings])
    checkpoint = SimpleNamespace(folder=root / "vla" / family / "checkpoint", has=lambda module: True)
    on_meta = Compute(torch.device("meta"), torch.float32)
    built = Unloaded(config.policy, config, vlas.libero(config.env.chunk), checkpoint, on_meta)
    tensors = {}
    for name, like in built.state_dict().items():
        if not name.startswith(("robot.", "log_std")):
            is_gain = like.dim() == 1 and name.endswith(("weight", "scale_factor"))
            adds_one_itself = name.startswith("paligemma") and "vision_tower" not in name  # Gemma's norms do.
            spread = 0.1 if like.dim() == 1 else like[0].numel() ** -0.5
            tensors[name] = (float(is_gain and not adds_one_itself) + spread * torch.randn(like.shape)).bfloat16()
    return tensors
