# Qwen2.5-VL-7B-Instruct with GRPO on Geometry3K's diagrams, with vLLM. It borrows math_grpo's settings. Needs 8 x 80 GB.
defaults: [text, policy: causal_lm, env: problems, algorithm: grpo, _self_, override engine: vllm]
policy: {path: Qwen/Qwen2.5-VL-7B-Instruct}
data: {train: hiyouga/geometry3k, list_choices: false, drop_unanswered: true}
env: {shards: 2}
rollout: {groups: 64, group_size: 8, max_new_tokens: 2048}
optim: {lr: 1e-6, weight_decay: 0.01}
run: {steps: 200, save_every: 20, eval_every: 20}
