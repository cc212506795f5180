# SmolLM2-135M learns to pick the smaller of two numbers, with GRPO. Needs 2 CPU cores and 4 GB.
defaults: [text, policy: causal_lm, env: problems, algorithm: grpo, _self_]
policy: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "generated:min/train", eval: "generated:min/test", chat: false, instruction: ""}
reward: {answer: whole}
rollout: {groups: 8, group_size: 8, max_new_tokens: 2}
optim: {lr: 4e-6}
trainer: {precision: float32} # the same arithmetic on any device
eval: {record: 8}
run: {steps: 75, eval_every: 25, save_every: 25, keep_checkpoints: 1}
