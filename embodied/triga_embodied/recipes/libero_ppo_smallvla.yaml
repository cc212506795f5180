# A small VLA with a flow head learns four tasks of LIBERO-Object from pixels: a few demonstrations, then PPO. Needs 2 CPU cores.
defaults: [base, policy: smallvla, env: libero, algorithm: ppo, _self_]
env:
  id: object/0+object/2+object/5+object/9
  image_size: 64
  detail: coarse
  wrist_camera: false
  chunk: 8
  num_envs: 16
  train_max_steps: 144
  expert_noise: 0.2
policy: {head: flow, keypoints: 8, width: 256}
warmup: {episodes: 12, epochs: 300, lr: 2e-3}
rollout: {groups: 64, record: 0}
algorithm: {credit: decision, ratio: decision}
optim: {lr: 1e-4, value_lr: 1e-3, critic_only_steps: 1, epochs: 4, minibatch_decisions: 256, beta2: 0.95}
trainer: {precision: float32}
run: {steps: 30, eval_every: 30, save_every: 5}
