# OpenVLA with LoRA and PPO on ManiSkill's Bridge tasks, at RLinf's settings. Needs 8 x 80 GB.
# For RL4VLA's task, which this checkpoint was warmed up on, see docs/robots/maniskill.md.
defaults: [base, policy: openvla, env: maniskill, algorithm: ppo, _self_, override placement: hybrid]
policy:
  path: gen-robot/openvla-7b-rlvla-warmup
  lora_rank: 32
  statistics_key: bridge_orig
  resize: bicubic
  gripper: bridge
env:
  id: PutCarrotOnPlateInScene-v1
  pixels: true
  num_envs: 128
  max_steps: 80
  reward: grasp
  shader: default
rollout: {horizon: 160}
algorithm: {ratio: action}
optim: {lr: 1e-4, value_lr: 3e-3, minibatch_decisions: 640, max_grad_norm: 10, weight_decay: 0.01}
engine: {batch_decisions: 64}
eval: {temperature: 0.6}
run: {steps: 200}
