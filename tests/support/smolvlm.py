"""A tiny random SmolVLM2, and a SmolVLA that started from it."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

WORDS = ["pick up the black bowl and place it on the plate", "open the top drawer of the cabinet", "turn on the stove"]
SPECIAL = {
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "image_token": "<image>",
    "end_of_utterance_token": "<end_of_utterance>",
}


def write_backbone(folder):
    from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration

    text = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 5}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-5, "vocab_size": 320}
    vision = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 64, "patch_size": 8}
    config = SmolVLMConfig(text_config=text, vision_config=vision, scale_factor=4, pad_token_id=0, image_token_id=3)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = SmolVLMForConditionalGeneration(config)
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.data.normal_(std=weight[0].numel() ** -0.5)
    model.save_pretrained(folder)

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<pad>", *SPECIAL.values()]
    trainer = trainers.BpeTrainer(
        vocab_size=320, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(WORDS, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "truncation_side": "left"}
    for name, contents in {
        "tokenizer_config": settings | {"extra_special_tokens": SPECIAL},
        "preprocessor_config": {"image_processor_type": "SmolVLMImageProcessor", "processor_class": "SmolVLMProcessor"},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


@cache
def folders():
    """The backbone, and a SmolVLA in LeRobot's layout, for two cameras, a state of 8 and actions of 7."""
    import vlas
    from triga_embodied.vla import export

    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    backbone, checkpoint = write_backbone(root / "backbone"), root / "checkpoint"
    checkpoint.mkdir()
    with torch.random.fork_rng():
        settings = [f"policy.path={backbone}", "policy.statistics=unit", "policy.vlm_layers=4"]
        policy = vlas.build("libero_grpo_smolvla", *settings, "trainer.precision=float32", "policy.denoise_steps=10")
    export.write(policy, policy.tensors(), checkpoint, torch.float32)
    return backbone, checkpoint
