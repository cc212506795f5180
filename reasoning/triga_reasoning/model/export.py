"""A trained language model as a Hugging Face folder: whole, or only its adapter."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triga import UserError
from triga.builders import ExportOptions
from triga.policy import is_critic
from triga.weights import check_fit
from triga_reasoning.config.text import CausalLMConfig, TextConfig
from triga_reasoning.model import images, loading
from triga_reasoning.model.tokens import Vocabulary

_BARE = "{{ messages | map(attribute='content') | join('\\n\\n') }}"


@torch.no_grad()
def write(
    policy: CausalLMConfig, config: TextConfig, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions
) -> None:
    """Write a trained language model as a Hugging Face folder, without its critic."""
    if options.adapter and not policy.lora_rank:
        raise UserError("--adapter needs a run with policy.lora_rank. This one trained the whole model.")
    dtype = getattr(torch, options.dtype)
    prefix = "base_model.model." if policy.lora_rank else ""
    base = Path(policy.path).expanduser()  # An adapter names it, and may be loaded from any folder.
    policy = replace(policy, path=str(base.resolve())) if base.is_dir() else policy
    model = loading.load(replace(policy, lora_rank=0), torch.float32, meta_init=False)
    if policy.lora_rank:
        from peft import get_peft_model

        model = get_peft_model(model, loading.lora(policy, model))
    targets = {name.removeprefix(prefix): tensor for name, tensor in model.state_dict().items()}
    names = [name for name in trained if not is_critic(name)]
    check_fit(targets, {name: trained[name].shape for name in names}, complete=False)
    for name in names:
        targets[name].copy_(trained[name])
    if not options.adapter and policy.lora_rank:
        model = model.merge_and_unload()

    vocabulary = Vocabulary.load(policy)
    if not options.adapter:
        # Servers take their defaults from here, and the source's top-k and penalties were not trained with.
        stops = [id for id in vocabulary.stop_ids if id not in vocabulary.placeholders]
        model.generation_config = type(model.generation_config)(eos_token_id=stops)
    if type(model.config).__module__.startswith("transformers."):
        vars(model.config).pop("auto_map", None)  # that code was not used, and is not copied
    for parameter in model.parameters():  # a buffer, such as a router's bias, stays exact
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, max_shard_size="5GB")
    _write_tokenizer(policy, config, vocabulary, folder)


def _write_tokenizer(policy: CausalLMConfig, config: TextConfig, vocabulary: Vocabulary, folder: Path) -> None:
    """Write the tokenizer, with a chat template that by default gives the prompts that the model was trained on."""
    tokenizer: Any = vocabulary.tokenizer
    if vocabulary.model.model_type in images.VLM_TYPES:
        processor = images.ImageProcessor(policy, vocabulary.model)
        tokenizer.chat_template = processor.template or tokenizer.chat_template
        processor.save(folder)
    if not config.data.chat:
        start = re.sub(r"x.*", "", tokenizer.decode(tokenizer.encode("x")), flags=re.DOTALL).strip()
        tokenizer.chat_template = "{{ bos_token }}" + _BARE if start else _BARE
    elif policy.thinking is not None:
        default = f"{{%- set enable_thinking = enable_thinking | default({str(policy.thinking).lower()}) %}}"
        tokenizer.chat_template = default + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
