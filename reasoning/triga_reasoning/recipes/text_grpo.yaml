# GRPO in your own multi-turn text environment: set policy.path and env.id. Needs a GPU, or a CPU for a very small model.
defaults: [text, policy: causal_lm, env: text, algorithm: grpo, _self_]
rollout: {groups: 16, group_size: 8, max_new_tokens: 256, turns: 8}
data: {max_prompt_tokens: 256}
optim: {lr: 1e-6, weight_decay: 0.01}
engine: {batch_decisions: 128}
eval: {record: 8}
run: {steps: 200, eval_every: 20, save_every: 20}
