"""Building a causal language model: whole, or on `meta` for a trainer that shards it before any weight is read."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import cached_file

from triga import UserError, pretrained
from triga_reasoning.config.text import CausalLMConfig
from triga_reasoning.model.images import VLM_TYPES

_OPTIONAL_VISION = ("qwen3_5", "qwen3_5_moe")


def settings(config: CausalLMConfig) -> Any:
    """Return the model's transformers config.

    An architecture that transformers has never uses the checkpoint's code.
    """
    try:
        found = pretrained.load(AutoConfig, "policy.path", config.path)
    except UserError:
        if not config.trust_remote_code:
            raise
        found = pretrained.load(AutoConfig, "policy.path", config.path, trust_remote_code=True)
    if quantised := getattr(found, "quantization_config", None):
        method = dict(quantised).get("quant_method", "an unknown method")
        raise UserError(
            f"policy.path={config.path} is quantised with {method}, and cannot be trained. Use its bfloat16 release. "
            "For DeepSeek's FP8 weights, inference/fp8_cast_bf16.py in deepseek-ai/DeepSeek-V3 makes one."
        )
    return found.get_text_config() if found.model_type in _OPTIONAL_VISION and not config.vision_tower else found


def load(config: CausalLMConfig, dtype: torch.dtype, *, meta_init: bool) -> Any:
    """Load a model, with its trainable weights in float32, and its frozen ones in the precision of the arithmetic.

    If `meta_init`, the checkpoint's parameters stay on `meta`, for `stream` to give. That takes safetensors.
    """
    found = settings(config)
    kind = AutoModelForImageTextToText if found.model_type in VLM_TYPES else AutoModelForCausalLM
    foreign = not type(found).__module__.startswith("transformers.")
    options = {"dtype": dtype if config.lora_rank else torch.float32, "trust_remote_code": foreign}
    if meta_init and files(config.path):
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            model = kind.from_config(found, **options)
        model.tie_weights()
    else:
        model, report = pretrained.load(kind, "policy.path", config.path, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"policy.path={config.path} lacks {len(missing)} of the model's tensors: {', '.join(missing[:8])}."
            )
    if config.lora_rank:
        _add_adapters(config, model)
    return model


def lora(config: CausalLMConfig, model: Any) -> Any:
    """Return peft's settings for LoRA. A vision tower gets no adapters, since engines apply none there."""
    from peft import LoraConfig

    # A state-space mixer reads some of its layers' weights directly, which would bypass their adapters.
    mixers = [name for name, module in model.named_modules() if hasattr(module, "A_log")]
    bypassed = [f"{mixer}.{layer}" for mixer in mixers for layer in ("out_proj", "dt_proj")]
    excluded = r"(?!.*\.(language|text)_model\.).*" if model.config.model_type in VLM_TYPES else bypassed or None
    alpha = config.lora_alpha or config.lora_rank
    return LoraConfig(r=config.lora_rank, lora_alpha=alpha, target_modules="all-linear", exclude_modules=excluded)


def _add_adapters(config: CausalLMConfig, model: Any) -> None:
    from peft import inject_adapter_in_model

    inject_adapter_in_model(lora(config, model), model)
    # peft gives adapters their base layer's type and device. Drawn again, they are the same however it was built.
    torch.manual_seed(torch.initial_seed())
    for layer in model.modules():
        if hasattr(layer, "lora_A"):
            for matrices in (layer.lora_A, layer.lora_B):
                matrices.to_empty(device="cpu").float()
            layer.reset_lora_parameters("default", True)


def stream(path: str, model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the checkpoint's tensors under `model`'s names, a layer at a time.

    They go through transformers' own conversions, which rename tensors and stack the experts of a mixture.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    with torch.device("meta"):
        twin = type(model)(model.config)
    names = {name.replace(".base_layer", ""): name for name in model.state_dict()}
    loading = LoadStateDictConfig(weight_mapping=get_model_conversion_mapping(twin))
    layers: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for file in files(path):
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                layers[tuple(re.findall(r"^.*?\.\d+\.", key) or [key])][key] = file
    for layer in layers.values():
        with ExitStack() as stack:
            handles = {file: stack.enter_context(safe_open(file, "pt")) for file in set(layer.values())}
            stored = {key: handles[file].get_slice(key) for key, file in layer.items()}
            convert_and_load_state_dict_in_model(twin, stored, loading)
            yield from ((names[name], tensor) for name, tensor in twin.state_dict().items() if not tensor.is_meta)
            twin.to_empty(device="meta")


def files(path: str) -> list[str]:
    """Return the checkpoint's safetensors files, fetched if they are not cached. None if it has none."""
    source = pretrained.source("policy.path", path)
    for offline in (True, False):
        with suppress(OSError):
            return [cached_file(source, "model.safetensors", local_files_only=offline)]
        with suppress(OSError):
            index = Path(cached_file(source, "model.safetensors.index.json", local_files_only=offline))
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return [cached_file(source, shard, local_files_only=offline) for shard in shards]
    return []
