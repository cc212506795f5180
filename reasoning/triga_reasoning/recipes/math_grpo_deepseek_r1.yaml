# DeepSeek-R1 with GRPO on MATH-lighteval, on Megatron and SGLang. Set policy.path to a bfloat16 copy. Needs 256 x 288 GB.
# An engine lies inside one node, and must hold 1.35 TB of weights.
defaults: [math_grpo_qwen3, _self_, override engine: sglang, override trainer: megatron]
policy: {path: "???", thinking: null}
rollout: {groups: 128, group_size: 16, max_new_tokens: 8192}
optim: {lr: 1e-6}
engine: {tensor_parallel: 8, memory_fraction: 0.75, batch_decisions: 64}
trainer: {tensor_parallel: 2, pipeline_parallel: 8, expert_parallel: 32, offload_optimizer: true}
run: {timeout_s: 14400}
