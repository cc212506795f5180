# A small flow policy pushes a puck in MetaWorld, from a sparse reward: a few demonstrations, then PPO. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: metaworld, algorithm: ppo, _self_]
env: {id: push-v3, chunk: 5, num_envs: 32, max_steps: 100, sparse: true, early_end: terminate, expert_noise: 0.4}
policy: {head: flow}
warmup: {episodes: 6, epochs: 200, lr: 2e-3}
rollout: {groups: 96, record: 0}
algorithm: {credit: decision, ratio: decision, gamma: 0.97, gae_lambda: 0.8, value_clip: null, self_imitation: 0.4}
optim: {lr: 1e-4, value_lr: 2e-3, epochs: 4, minibatch_decisions: 256, beta2: 0.95, decay: linear, decay_steps: 20, final_lr_fraction: 0.3}
trainer: {precision: float32}
eval: {episodes: 100, record: 2}
run: {steps: 20, eval_every: 100}
