"""The sizes of the models, which are the published ones unless they are tiny. This file runs in both venvs."""

from typing import Any, NamedTuple

IMAGE_SIDE = 224
PATCH_SIDE = 14
OPENVLA_ACTION_IDS = slice(31744, 32000)


class Tower(NamedTuple):
    width: int
    depth: int
    heads: int


class OpenVLAShape(NamedTuple):
    dino: Tower
    siglip: Tower
    llama: dict[str, Any]
    """The arguments of transformers' `LlamaConfig`."""


def openvla(tiny: bool) -> OpenVLAShape:
    if tiny:
        llama = _decoder(width=32, inner=64, depth=2, heads=2, kv_heads=2, vocabulary=32064)
        return OpenVLAShape(Tower(16, 2, 2), Tower(16, 2, 2), llama)
    llama = _decoder(width=4096, inner=11008, depth=32, heads=32, kv_heads=32, vocabulary=32064)
    return OpenVLAShape(Tower(1024, 24, 16), Tower(1152, 27, 16), llama)


def pi0(tiny: bool) -> dict[str, Any]:
    """Return the checkpoint's config.json. An empty one stands for the published sizes."""
    if not tiny:
        return {}
    gemma = {"width": 32, "mlp_dim": 64, "depth": 2, "num_heads": 2, "num_kv_heads": 1, "head_dim": 16}
    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return {"dimensions": {"paligemma": gemma, "action_expert": gemma, "vision": vision, "vocab_size": 512}}


def qwen(tiny: bool) -> dict[str, Any]:
    """Return the arguments of transformers' `Qwen2Config` for Qwen2.5-1.5B."""
    if tiny:
        return _decoder(width=32, inner=64, depth=2, heads=2, kv_heads=1, vocabulary=50000)
    return _decoder(width=1536, inner=8960, depth=28, heads=12, kv_heads=2, vocabulary=151936)


def _decoder(*, width: int, inner: int, depth: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }
