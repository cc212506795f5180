"""A transformer's size from its config.json alone, without importing torch or transformers."""

import logging

from triga import UserError
from triga.builders import Footprint
from triga_envs.errors import first_line
from triga_reasoning.config import model_config
from triga_reasoning.config.megatron import MegatronConfig
from triga_reasoning.config.text import LOGITS, CausalLMConfig, TextConfig

log = logging.getLogger("triga.footprint")

_BYTES_A_TOKEN = 24
"""Its id, its log-prob, the version that sampled it, and its value."""


def estimate(policy: CausalLMConfig, config: TextConfig) -> Footprint | None:
    """Estimate from a config.json in Llama's layout, dense or with experts. Return None for any other, or for none."""
    try:
        model = model_config.read_model_config(policy.path)
        model = model.get("text_config", model)
        width, layers, vocabulary = model["hidden_size"], model["num_hidden_layers"], model["vocab_size"]
        heads, inner = model["num_attention_heads"], model["intermediate_size"]
    except model_config.UNREADABLE as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        log.warning(f"policy.path={policy.path}: its config.json gives no size: {cause}.")
        return None
    if heads % config.engine.tensor_parallel:
        raise UserError(
            f"engine.tensor_parallel={config.engine.tensor_parallel} does not divide the model's {heads} heads."
        )
    if isinstance(config.trainer, MegatronConfig) and (problems := list(config.trainer.validate_model(model))):
        raise UserError("\n".join(problems))
    head = model.get("head_dim") or width // heads
    queries, keys = heads * head, (model.get("num_key_value_heads") or heads) * head
    experts = model_config.count_experts(model)
    inner = model.get("moe_intermediate_size", inner) if experts else inner

    layer = 2 * width * (queries + keys) + 3 * width * inner * (experts or 1)
    outer = width * vocabulary * (1 if model.get("tie_word_embeddings") else 2)
    adapters = policy.lora_rank * layers * (4 * width + 2 * (queries + keys) + 3 * (width + inner) * (experts or 1))
    kept = 10 * width + 3 * (queries + keys) + 4 * inner * (model.get("num_experts_per_tok") or 1)
    kept = 2 * width * layers + kept if config.trainer.may_recompute else kept * layers
    tokens = config.max_episode_tokens
    # The plain head has a chunk of logits at a time: three copies in float32, and their gradient. The compiled head
    # keeps them all in 16 bits, and adds their gradient.
    plain = 8 * min(vocabulary, LOGITS // max(tokens, config.trainer.planned_tokens))
    logits = plain if policy.compile is False else max(plain, 2 * vocabulary)
    return Footprint(
        trainable=adapters or layers * layer + outer,
        frozen=layers * layer + outer if adapters else 0,
        largest_block=2 * layer + outer,
        tokens=tokens,
        activations_per_token=kept + logits,
        cache_per_decision=2 * keys * layers * tokens + 8 * vocabulary,
        batch_bytes=config.rollout.groups * config.rollout.group_size * tokens * _BYTES_A_TOKEN,
        largest_tensor=0 if adapters else max(width * vocabulary, 2 * width * inner * experts),
        trains_only_adapters=bool(adapters),
        experts=layers * 3 * width * inner * experts,
    )
