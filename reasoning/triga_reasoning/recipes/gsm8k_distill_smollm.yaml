# SmolLM2-360M teaches SmolLM2-135M how to begin its answers to GSM8K, by on-policy distillation. Needs 2 CPU cores and 8 GB.
defaults: [text, policy: causal_lm, env: problems, algorithm: distill, _self_]
policy: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
data: {train: openai/gsm8k, instruction: ""}
reward: {processes: 0}
rollout: {groups: 3, group_size: 12, max_new_tokens: 10}
algorithm: {normalize: true}
optim: {lr: 4e-5, warmup_steps: 2, decay: linear}
trainer: {precision: float32}
eval: {episodes: 16, samples: 8, temperature: 1}
run: {steps: 20, eval_every: 20, save_every: 20, keep_checkpoints: 1}
