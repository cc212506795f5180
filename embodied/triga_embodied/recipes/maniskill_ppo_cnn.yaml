# A CNN picks up a cube from pixels with PPO, at the settings of ManiSkill's own baseline. Needs 1 x 24 GB.
defaults: [base, policy: cnn, env: maniskill, algorithm: ppo, _self_]
env:
  id: PickCube-v1
  pixels: true
  num_envs: 256
  early_end: truncate
  kwargs: {control_mode: pd_joint_delta_pos}
rollout: {horizon: 50}
algorithm: {credit: action, ratio: action, gamma: 0.8, gae_lambda: 0.9, value_coef: 0.5, value_clip: null, target_kl: 0.2}
optim: {lr: 3e-4, eps: 1e-5, epochs: 8, minibatch_decisions: 1600, max_grad_norm: 0.5}
trainer: {precision: float32}
run: {steps: 781, eval_every: 25}
