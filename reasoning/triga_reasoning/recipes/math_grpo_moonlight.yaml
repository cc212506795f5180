# Moonlight-16B-A3B with GRPO on MATH-lighteval, on Megatron and vLLM. Needs 8 x 80 GB.
# Its tokenizer is code in the checkpoint, so add policy.trust_remote_code=true once you trust that.
defaults: [math_grpo_qwen3, _self_, override trainer: megatron]
policy: {path: moonshotai/Moonlight-16B-A3B-Instruct, thinking: null}
engine: {tensor_parallel: 2}
trainer: {expert_parallel: 8}
