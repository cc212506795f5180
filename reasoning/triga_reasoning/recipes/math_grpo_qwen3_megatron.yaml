# math_grpo_qwen3 on Megatron, with Qwen3-8B over two GPUs. Needs 8 x 80 GB.
defaults: [math_grpo_qwen3, _self_, override trainer: megatron]
trainer: {tensor_parallel: 2}
