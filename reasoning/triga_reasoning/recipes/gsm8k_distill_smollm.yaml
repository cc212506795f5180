# SmolLM2-360M teaches SmolLM2-135M how to begin its answers to GSM8K, by on-policy distillation. Needs 2 CPU cores and 8 GB.
defaults: [text, policy: causal_lm, env: problems, algorithm: distill, _self_]
policy: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
data: {train: openai/gsm8k, instruction: ""}
reward: {processes: 0}
rollout: {groups: 2, group_size: 8, max_new_tokens: 24}
algorithm: {normalize: true}
optim: {lr: 5e-5, warmup_steps: 4, decay: linear}
trainer: {precision: float32}
eval: {episodes: 16, samples: 4, temperature: 1}
run: {steps: 36, eval_every: 36, save_every: 36, keep_checkpoints: 1}
