# Qwen3-30B-A3B, not thinking, with GRPO on MATH-lighteval, on Megatron and vLLM. Needs 16 x 80 GB.
defaults: [math_grpo_qwen3, _self_, override trainer: megatron]
policy: {path: "modelscope:Qwen/Qwen3-30B-A3B"}
engine: {tensor_parallel: 4}
trainer: {tensor_parallel: 2, pipeline_parallel: 2, expert_parallel: 8}
