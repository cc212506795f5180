# A small flow policy pushes a puck in MetaWorld, from a sparse reward: a short imitation, then PPO. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: metaworld, algorithm: ppo, _self_]
env: {id: push-v3, chunk: 5, num_envs: 32, max_steps: 100, sparse: true, early_end: terminate, expert_noise: 0.4}
policy: {head: flow, noisy_step: 3, noise_level: 1.5}
warmup: {episodes: 24, epochs: 30, lr: 2e-3}
rollout: {groups: 96, record: 0}
algorithm: {credit: decision, ratio: decision, gamma: 0.97, gae_lambda: 0.8, value_clip: null}
optim: {lr: 4e-4, value_lr: 2e-3, epochs: 4, minibatch_decisions: 512, beta2: 0.95, decay: linear, final_lr_fraction: 0.2}
trainer: {precision: float32}
eval: {episodes: 100, record: 2}
run: {steps: 80, eval_every: 100}
