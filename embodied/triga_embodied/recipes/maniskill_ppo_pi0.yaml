# π0's action expert with Flow-Noise and PPO on ManiSkill's Bridge tasks, at RLinf's settings. Needs 8 x 80 GB.
# For RL4VLA's task, which this checkpoint was trained on, see docs/robots/maniskill.md.
defaults: [base, policy: pi0, env: maniskill, algorithm: ppo, _self_]
policy:
  path: RLinf/RLinf-Pi0-ManiSkill-25Main-SFT
  cameras: 1
  horizon: 8
  state_dims: [0, 1, 2, 3, 4, 5, 6, 7]
  gripper: bridge
  denoise_steps: 4
  noise: flow_noise
env:
  id: PutCarrotOnPlateInScene-v1
  pixels: true
  chunk: 5
  num_envs: 320
  max_steps: 80
  reward: grasp
  shader: default
rollout: {horizon: 80}
algorithm: {credit: decision, ratio: token, entropy_coef: 0.005}
optim: {lr: 7.91e-6, value_lr: 1.55e-4, epochs: 4, minibatch_decisions: 5120, beta2: 0.95, weight_decay: 0.01}
run: {steps: 200}
