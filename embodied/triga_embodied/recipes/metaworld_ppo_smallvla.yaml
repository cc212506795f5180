# One small VLA opens and closes a drawer and a window in MetaWorld: imitation, then PPO from pixels. Needs 2 CPU cores.
defaults: [base, policy: smallvla, env: metaworld, algorithm: ppo, _self_]
env:
  id: drawer-open-v3+drawer-close-v3+window-open-v3+window-close-v3
  pixels: true
  image_size: 64
  camera: topview
  chunk: 5
  num_envs: 8
  max_steps: 100
  train_max_steps: 120
  sparse: true
  early_end: terminate
  expert_noise: 0.4
policy: {keypoints: 8, width: 256, log_std: -1.2, learn_std: false}
warmup: {episodes: 160, epochs: 80, lr: 2e-3}
rollout: {groups: 48}
algorithm: {credit: decision, ratio: decision, gamma: 0.95, gae_lambda: 0.8}
optim: {lr: 1.5e-4, value_lr: 2e-3, critic_only_steps: 2, epochs: 4, minibatch_decisions: 256, decay: linear}
trainer: {precision: float32}
eval: {record: 4}
run: {steps: 24, eval_every: 24, save_every: 4}
