# A small VLA with a flow head learns four tasks of LIBERO-Object from pixels: a short imitation, then PPO. Needs 2 CPU cores.
defaults: [base, policy: smallvla, env: libero, algorithm: ppo, _self_]
env:
  id: object/1+object/2+object/3+object/6
  image_size: 64
  detail: coarse
  wrist_camera: false
  chunk: 5
  num_envs: 32
  train_max_steps: 150
  expert_noise: 0.15
policy: {head: flow, keypoints: 8, instruction_features: 16, position_octaves: 3, noisy_step: 3, noise_level: 0.9}
warmup: {episodes: 8, epochs: 70, lr: 2e-3}
rollout: {groups: 32, record: 0}
algorithm: {credit: decision, ratio: decision, gamma: 0.98, gae_lambda: 0.85, value_clip: null}
optim: {lr: 1.5e-4, value_lr: 2e-3, epochs: 4, minibatch_decisions: 256, beta2: 0.95, warmup_steps: 2, decay: linear}
trainer: {precision: float32}
run: {steps: 218, eval_every: 218, save_every: 10}
