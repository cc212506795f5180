"""The policy as a standalone engine sees it: a checkpoint, its limits, and its tensors under their stored names."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from torch import nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from triga import UserError, pretrained
from triga.config import Config
from triga.device import Compute
from triga.weights import Bucket
from triga_reasoning.config.text import CausalLMConfig, TextConfig
from triga_reasoning.model import loading
from triga_reasoning.model.sampling import StopStrings
from triga_reasoning.model.tokens import Vocabulary


class Model:
    """The policy as vLLM or SGLang sees it: a checkpoint, its limits, and its tensors' stored names."""

    def __init__(self, config: Config, compute: Compute) -> None:
        assert isinstance(config, TextConfig) and isinstance(config.policy, CausalLMConfig)
        self.policy, self.compute, self._engine = config.policy, compute, config.engine.name
        # It holds no weights. It knows the trainer's names, and making it fetches the checkpoint.
        self._meta_model = loading.load(replace(self.policy, lora_rank=0), compute.dtype, meta_init=True).to("meta")
        self.folder, self.tokenizer = _folder(self.policy.path), self.policy.tokenizer or _folder(self.policy.path)
        self.dtype = str(compute.dtype).removeprefix("torch.")
        self.image_options = dict(self.policy.image_options)
        self.sees_images = hasattr(loading.settings(replace(self.policy, vision_tower=True)), "vision_config")
        vocabulary = Vocabulary.load(self.policy)
        self.stop_ids, self.max_new_tokens = list(vocabulary.stop_ids), config.rollout.max_new_tokens
        self.stop_strings = StopStrings(vocabulary.tokenizer, config.rollout.stop_strings)
        self.needs_tokenizer = self.sees_images or bool(self.stop_strings)
        self.max_tokens = min(config.max_episode_tokens, vocabulary.context or config.max_episode_tokens)

    def has_ended(self, ids: Sequence[int]) -> bool:
        is_stopped = bool(ids) and (ids[-1] in self.stop_ids or self.stop_strings.found(ids))
        return is_stopped or len(ids) >= self.max_new_tokens

    def as_stored(self, bucket: Bucket) -> Bucket:
        """Return copies in the engine's precision, named and split as in a checkpoint: a mixture's experts come apart.

        A buffer keeps its type. Rounded, DeepSeek's router bias would choose other experts than the trainer's does.
        """
        stored, buffers = (
            revert_weight_conversion(self._meta_model, dict(bucket)),
            dict(self._meta_model.named_buffers()),
        )
        return {
            name: tensor.to(tensor.dtype if name in buffers else self.compute.dtype, copy=True).contiguous()
            for name, tensor in stored.items()
        }

    def write_adapter(self, tensors: Bucket, folder: Path) -> None:
        """Write the trainer's LoRA matrices as peft would save them."""
        stored, targets = {}, set()
        for name, tensor in tensors.items():
            layer, _, matrix = name.removesuffix(".default.weight").rpartition(".")
            layer = self._stored_layer(layer)
            stored[f"base_model.model.{layer}.{matrix}.weight"] = tensor
            targets.add(layer.rpartition(".")[2])
        rank = self.policy.lora_rank
        settings = {"r": rank, "lora_alpha": self.policy.lora_alpha or rank, "target_modules": sorted(targets)}
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **settings}), "utf-8")
        save_file(stored, folder / "adapter_model.safetensors")

    def _stored_layer(self, layer: str) -> str:
        """Return the name that a checkpoint has for an adapted layer.

        An engine adapts only the language model's linear layers, and only those that a checkpoint stores whole.
        """
        module, stored = self._meta_model.get_submodule(layer.replace(".base_layer", "")), {}
        if isinstance(module, nn.Linear | Conv1D) and module in self._meta_model.get_decoder().modules():
            stored = revert_weight_conversion(self._meta_model, {f"{layer}.weight": module.weight})
        if len(stored) != 1:
            raise UserError(
                f"policy.lora_rank={self.policy.lora_rank} gives {layer} an adapter, which engine={self._engine} "
                "cannot take. Set policy.lora_rank=0, or engine=hf."
            )
        return next(iter(stored)).removesuffix(".weight")


def _folder(path: str) -> str:
    """Return a model's local folder.

    Given a hub name, an engine would ask the hub about files that are already here.
    """
    return str(Path(cached_file(pretrained.source("policy.path", path), "config.json", local_files_only=True)).parent)
