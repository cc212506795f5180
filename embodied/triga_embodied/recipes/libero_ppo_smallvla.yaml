# A small VLA with a flow head learns four tasks of LIBERO-Object from pixels: a short imitation, then PPO. Needs 2 CPU cores.
defaults: [base, policy: smallvla, env: libero, algorithm: ppo, _self_]
env:
  id: object/0+object/2+object/5+object/9
  image_size: 64
  detail: coarse
  wrist_camera: false
  chunk: 8
  num_envs: 32
  train_max_steps: 160
  expert_noise: 0.15
policy: {head: flow, keypoints: 8, width: 256, noise_level: 0.6}
warmup: {episodes: 32, epochs: 80, lr: 2e-3}
rollout: {groups: 96, record: 0}
algorithm: {credit: decision, ratio: decision, gamma: 0.97, gae_lambda: 0.8, value_clip: null, self_imitation: 0.4, self_imitation_epochs: 12, self_imitation_lr_factor: 25}
optim: {lr: 4e-5, value_lr: 2e-3, epochs: 2, minibatch_decisions: 256, beta2: 0.95, decay: linear, decay_steps: 20, final_lr_fraction: 0.3}
trainer: {precision: float32}
run: {steps: 20, eval_every: 100, save_every: 2}
