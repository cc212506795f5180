# Qwen2.5-3B-Instruct with LoRA and GRPO on GSM8K, at verl's settings, with vLLM. Needs 4 x 24 GB.
defaults: [text, policy: causal_lm, env: problems, algorithm: grpo, _self_, override engine: vllm]
policy: {path: Qwen/Qwen2.5-3B-Instruct, lora_rank: 64, lora_alpha: 32}
data: {train: openai/gsm8k, max_prompt_tokens: 512}
rollout: {groups: 16, group_size: 4, max_new_tokens: 1024, shuffle: false}
algorithm: {aggregation: mean, dual_clip: 3, kl_coef: 0.001}
optim: {lr: 3e-6, weight_decay: 0.01}
engine: {tensor_parallel: 2, memory_fraction: 0.6}
run: {epochs: 1, save_every: 20, eval_every: 5}
