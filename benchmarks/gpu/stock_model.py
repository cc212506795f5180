"""OpenVLA's network with LoRA, put together from transformers and peft, all in bfloat16. It runs in .venv-peers."""

from pathlib import Path
from typing import NamedTuple

import peft
import tokenizers
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad
from torch.nn.utils.rnn import pad_sequence

from gpu import shapes, workload
from gpu.job import Job

PATCHES = (shapes.IMAGE_SIDE // shapes.PATCH_SIDE) ** 2
SIGLIP_MLP_RATIO = 3.7362
START_ID = 1
SPACE_ID = 29871


class Inputs(NamedTuple):
    pixels: Tensor
    """[rows, 3, 224, 224], normalised."""
    ids: Tensor
    """[rows, tokens]: the prompts, padded on the left."""
    mask: Tensor
    """[rows, tokens]: true where `ids` is not padding."""


class StockOpenVLA(nn.Module):
    """Each tower is built without its last block, which OpenVLA never reads. There is no value head."""

    def __init__(self, shape: shapes.OpenVLAShape) -> None:
        super().__init__()
        dino = transformers.Dinov2WithRegistersConfig(**_tower_arguments(shape.dino), num_register_tokens=4)
        siglip = transformers.SiglipVisionConfig(
            **_tower_arguments(shape.siglip),
            intermediate_size=int(shape.siglip.width * SIGLIP_MLP_RATIO),
            hidden_act="gelu",
            vision_use_head=False,
        )
        self.dino = transformers.Dinov2WithRegistersModel(dino)
        self.siglip = transformers.SiglipVisionModel(siglip)
        self.llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape.llama, eos_token_id=None))
        features = shape.dino.width + shape.siglip.width
        width = self.llama.config.hidden_size
        self.projector = nn.Sequential(
            nn.Linear(features, 4 * features),
            nn.GELU(),
            nn.Linear(4 * features, width),
            nn.GELU(),
            nn.Linear(width, width),
        )

    def embed(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the embeddings of the image and the prompt, and their mask."""
        features = [tower(inputs.pixels).last_hidden_state[:, -PATCHES:] for tower in (self.dino, self.siglip)]
        image = self.projector(torch.cat(features, -1))
        text = self.llama.get_input_embeddings()(inputs.ids)
        return torch.cat([image, text], 1), pad(inputs.mask, (PATCHES, 0), value=True)

    def chunk_logprobs(self, inputs: Inputs) -> Tensor:
        """Return OFT's [rows, action tokens, bins], from one pass in which every token attends to every other."""
        action_tokens = workload.OFT_CHUNK * workload.ACTION_DIMS
        embeddings, mask = self.embed(inputs)
        embeddings = pad(embeddings, (0, 0, 0, action_tokens))
        mask = pad(mask, (0, action_tokens), value=True)
        both_ways = mask[:, None, None, :].expand(-1, 1, mask.shape[1], -1)
        output = self.llama(
            inputs_embeds=embeddings, attention_mask=both_ways, use_cache=False, logits_to_keep=action_tokens
        )
        return output.logits[..., shapes.OPENVLA_ACTION_IDS].float().log_softmax(-1)


class Processor:
    """It makes the network's inputs from raw observations, and resizes on the device, where that costs least."""

    def __init__(self, job: Job) -> None:
        self._device = job.device
        self._tokenizer = tokenizers.Tokenizer.from_file(str(Path(job.model, "tokenizer.json")))

    def resize(self, frames: Tensor) -> Tensor:
        """Return [rows, 3, 224, 224] bytes on the device, from [rows, height, width, 3] that are upside down."""
        upright = frames.to(self._device).flip(1, 2).permute(0, 3, 1, 2)
        resized = interpolate(upright.float(), shapes.IMAGE_SIDE, mode="bicubic", antialias=True)
        return resized.round().clamp(0, 255).byte()

    def tokenize(self, instructions: list[str]) -> list[Tensor]:
        prompts = [f"In: What action should the robot take to {text}?\nOut:" for text in instructions]
        return [torch.tensor([START_ID, *self._tokenizer.encode(prompt).ids, SPACE_ID]) for prompt in prompts]

    def collate(self, resized: Tensor, prompts: list[Tensor]) -> Inputs:
        pixels = resized.to(self._device).bfloat16() / 127.5 - 1
        ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left").to(self._device)
        return Inputs(pixels, ids.clamp(min=0), ids >= 0)


def build(job: Job) -> StockOpenVLA:
    """Return the network with random weights, and an adapter on each linear layer, as on Triga's side."""
    torch.manual_seed(0)
    with torch.device(job.device):
        model = StockOpenVLA(shapes.openvla(job.tiny))
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    lora = peft.LoraConfig(r=workload.LORA_RANK, lora_alpha=workload.LORA_RANK, target_modules=linears)
    peft.inject_adapter_in_model(lora, model)
    return model.bfloat16()


def _tower_arguments(tower: shapes.Tower) -> dict[str, int]:
    return {
        "hidden_size": tower.width,
        "num_hidden_layers": tower.depth - 1,
        "num_attention_heads": tower.heads,
        "image_size": shapes.IMAGE_SIDE,
        "patch_size": shapes.PATCH_SIDE,
    }
