# A small token policy pushes a puck in MetaWorld, from a sparse reward: a few demonstrations, then GRPO. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: metaworld, algorithm: grpo, _self_]
env: {id: push-v3, chunk: 5, num_envs: 32, max_steps: 100, sparse: true, early_end: terminate, expert_noise: 0.4}
policy: {head: tokens, activation: relu}
warmup: {episodes: 6, epochs: 200, lr: 2e-3}
rollout: {groups: 24, group_size: 4, record: 0}
algorithm: {clip_high: 0.28, self_imitation: 0.4, self_imitation_lr_factor: 3}
optim: {lr: 3e-4, epochs: 2, minibatch_decisions: 512, decay: linear, decay_steps: 20, final_lr_fraction: 0.3}
trainer: {precision: float32}
eval: {episodes: 100, record: 2}
run: {steps: 20, eval_every: 100}
