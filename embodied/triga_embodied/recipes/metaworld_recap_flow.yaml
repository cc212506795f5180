# A small flow policy pushes a puck in MetaWorld: a short imitation, then rounds of logging and RECAP. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: metaworld, algorithm: recap, _self_]
env: {id: push-v3, chunk: 5, num_envs: 32, max_steps: 100, sparse: true, early_end: terminate, expert_noise: 0.4}
policy: {head: flow, noisy_step: 3, noise_level: 1.5}
warmup: {episodes: 24, epochs: 30, lr: 2e-3}
rollout: {groups: 256, record: 0}
algorithm: {gamma: 0.98, lookahead: 3, value_updates: 1000, updates: 1000}
optim: {lr: 1e-3, decay: linear, final_lr_fraction: 0.2}
trainer: {precision: float32}
eval: {episodes: 100, record: 2}
run: {steps: 4}
