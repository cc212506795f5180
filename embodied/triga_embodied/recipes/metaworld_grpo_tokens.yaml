# A small token policy pushes a puck in MetaWorld, from a sparse reward: a short imitation, then GRPO. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: metaworld, algorithm: grpo, _self_]
env: {id: push-v3, chunk: 5, num_envs: 32, max_steps: 100, sparse: true, early_end: terminate, expert_noise: 0.4}
policy: {head: tokens, activation: relu}
warmup: {episodes: 24, epochs: 40, lr: 2e-3}
rollout: {groups: 24, group_size: 4, record: 0}
algorithm: {clip_high: 0.28}
optim: {lr: 7e-4, epochs: 4, minibatch_decisions: 512, decay: linear, final_lr_fraction: 0.2}
trainer: {precision: float32}
eval: {episodes: 100, record: 2}
run: {steps: 100, eval_every: 100}
