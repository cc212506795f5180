# SmolLM2-360M teaches SmolLM2-135M on GSM8K's questions, by on-policy distillation. Needs 2 CPU cores and 8 GB.
defaults: [text, policy: causal_lm, env: problems, algorithm: distill, _self_]
policy: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
data: {train: openai/gsm8k, instruction: ""}
reward: {processes: 0}
rollout: {groups: 2, group_size: 8, max_new_tokens: 24}
algorithm: {normalize: true}
optim: {lr: 6e-5, warmup_steps: 2, decay: linear}
trainer: {precision: float32}
eval: {episodes: 16, samples: 4, temperature: 1}
run: {steps: 24, eval_every: 24, save_every: 24, keep_checkpoints: 1}
