"""A transformers model's architecture, in Megatron's terms."""

import itertools
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_mlp_module_spec_for_backend
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from triga_reasoning.config import model_config
from triga_reasoning.config.megatron import MegatronConfig
from triga_reasoning.megatron.layers import Attention, MegatronNorm, WholeLinear

HAS_TRANSFORMER_ENGINE = bool(find_spec("transformer_engine"))
# megatron-core 0.16 takes its own mock for the real thing here, and leaves a name undefined there
if not HAS_TRANSFORMER_ENGINE:
    multi_latent_attention.HAVE_TE, moe_utils.te_general_gemm = False, None


def stages(layers: int, count: int) -> list[range]:
    """Divide the layers among the pipeline's stages.

    The first stage, which also holds the embedding, is never one of the longer.
    """
    return [range(*bounds) for bounds in itertools.pairwise(layers * stage // count for stage in range(count + 1))]


def build(outline: Any, config: MegatronConfig, stage: int, dtype: torch.dtype) -> Any:
    """Build one pipeline stage of `outline`, a transformers model, with no values in its weights."""
    model, runs = outline.config, stages(outline.config.num_hidden_layers, config.pipeline_parallel)
    fast = config.transformer_engine and HAS_TRANSFORMER_ENGINE
    settings, sources = _settings(model, config, runs, dtype, fast), [outline.model.layers[n] for n in runs[stage]]
    built = GPTModel(
        settings,
        TransformerBlockSubmodules([_layer(source, settings, fast) for source in sources], MegatronNorm),
        vocab_size=model.vocab_size + -model.vocab_size % config.tensor_parallel,
        max_sequence_length=model.max_position_embeddings,
        pre_process=stage == 0,
        post_process=stage == len(runs) - 1,
        share_embeddings_and_output_weights=model.tie_word_embeddings,
        position_embedding_type="none",  # `Attention` applies them
    )
    for layer, source in zip(built.decoder.layers, sources, strict=True):
        layer.self_attention.core_attention.scale = source.self_attn.scaling
        if hasattr(source.mlp, "experts"):
            layer.mlp.register_forward_hook(_forget_routing)
        if settings.multi_latent_attention:
            _fit_latent(layer.self_attention, source.self_attn, settings)
    return built


def _settings(model: Any, config: MegatronConfig, runs: list[range], dtype: torch.dtype, fast: bool) -> Any:
    layout = [["decoder"] * len(run) for run in runs]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    settings = {
        "num_layers": model.num_hidden_layers,
        "hidden_size": model.hidden_size,
        "ffn_hidden_size": model.intermediate_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.num_key_value_heads,
        "kv_channels": getattr(model, "head_dim", None),
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.rms_norm_eps,
        "qk_layernorm": model.model_type not in ("llama", "qwen2"),
        "add_bias_linear": False,
        "add_qkv_bias": model.model_type == "qwen2",
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "tensor_model_parallel_size": config.tensor_parallel,
        "sequence_parallel": config.tensor_parallel > 1,
        "context_parallel_size": config.context_parallel,
        "expert_model_parallel_size": config.expert_parallel,
        "expert_tensor_parallel_size": 1,
        "pipeline_model_parallel_size": len(runs),
        "pipeline_model_parallel_layout": layout if len(runs) > 1 else None,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "perform_initialization": False,
        "calculate_per_token_loss": True,  # so that nothing rescales the loss, which is already divided by its total
    }
    if experts := model_config.count_experts(model.to_dict()):
        settings |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": model.moe_intermediate_size,
            "moe_router_topk": model.num_experts_per_tok,
            "moe_router_pre_softmax": not model.norm_topk_prob,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_grouped_gemm": fast,
            "moe_permute_fusion": fast,
        }
    if model.model_type != "deepseek_v3":
        return TransformerConfig(**settings)
    limited = model.topk_group < model.n_group
    return MLATransformerConfig(
        **settings | {"kv_channels": model.v_head_dim},
        q_lora_rank=model.q_lora_rank,
        kv_lora_rank=model.kv_lora_rank,
        qk_head_dim=model.qk_nope_head_dim,
        qk_pos_emb_head_dim=model.qk_rope_head_dim,
        v_head_dim=model.v_head_dim,
        rope_type="rope",
        moe_shared_expert_intermediate_size=model.n_shared_experts * model.moe_intermediate_size,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_bias_update_rate=0.0,  # as in transformers
        moe_router_topk_scaling_factor=model.routed_scaling_factor,
        moe_router_num_groups=model.n_group if limited else None,
        moe_router_group_topk=model.topk_group if limited else None,
    )


def _layer(source: Any, settings: Any, fast: bool) -> Any:
    """Return the specification of one transformer layer.

    Norms are never fused into a linear layer, so the weights have the same names with Transformer Engine.
    """
    backend = LocalSpecProvider()
    if fast:
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        backend = TESpecProvider()
        backend.fuse_layernorm_and_linear = lambda: False
    spec = get_gpt_layer_local_spec(multi_latent_attention=settings.multi_latent_attention)
    parts, attention = spec.submodules, spec.submodules.self_attention.submodules
    experts = settings.num_moe_experts if hasattr(source.mlp, "experts") else None
    parts.input_layernorm = parts.pre_mlp_layernorm = MegatronNorm
    parts.mlp = get_mlp_module_spec_for_backend(backend, experts, moe_grouped_gemm=fast)
    attention.core_attention = Attention
    for name in vars(attention):
        if name.startswith("linear_"):
            by_rows = name == "linear_proj"
            setattr(attention, name, backend.row_parallel_linear() if by_rows else backend.column_parallel_linear())
        elif name.endswith("_layernorm") and settings.qk_layernorm:
            setattr(attention, name, MegatronNorm)
    return spec


def _forget_routing(mixture: Any, *_: Any) -> None:
    """Clear what a mixture's dispatcher keeps after a forward pass.

    The dispatcher keeps its last routing, which would hold on to all of a recomputed layer's activations.
    """
    mixture.token_dispatcher.probs = None


def _fit_latent(attention: Any, source: Any, settings: Any) -> None:
    attention.rotary_pos_emb.inv_freq.zero_()  # Megatron then only sorts the pairs' halves apart, for `Attention`
    attention.kv_layernorm.eps = source.kv_a_layernorm.variance_epsilon
    attention.linear_kv_down_proj = WholeLinear(settings, settings.hidden_size, source.kv_a_proj_with_mqa.out_features)
    if settings.q_lora_rank:
        attention.q_layernorm.eps = source.q_a_layernorm.variance_epsilon
        attention.linear_q_down_proj = WholeLinear(settings, settings.hidden_size, settings.q_lora_rank)
