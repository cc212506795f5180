# A small VLA reaches the cube that an instruction names: imitation, then PPO from pixels. Needs 2 CPU cores.
defaults: [base, policy: smallvla, env: maniskill, algorithm: ppo, _self_]
env: {id: ReachNamedCube-v1, device: cpu, pixels: true, chunk: 4, num_envs: 16}
policy: {log_std: -1.6, learn_std: false}
warmup: {episodes: 200, epochs: 64, lr: 2e-3}
rollout: {groups: 64}
algorithm: {credit: decision, ratio: decision, gamma: 0.5}
optim: {lr: 3e-4, value_lr: 2e-3, critic_only_steps: 2, epochs: 4, minibatch_decisions: 64, decay: linear, decay_steps: 25}
trainer: {precision: float32}
run: {steps: 25, eval_every: 25, save_every: 5}
