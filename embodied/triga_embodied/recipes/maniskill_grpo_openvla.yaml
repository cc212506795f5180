# OpenVLA, trained whole, with GRPO on ManiSkill's Bridge tasks, at RLinf's settings. Needs 8 x 80 GB.
defaults: [base, policy: openvla, env: maniskill, algorithm: grpo, _self_, override placement: hybrid]
policy:
  path: gen-robot/openvla-7b-rlvla-warmup
  statistics_key: bridge_orig
  resize: bicubic
  gripper: bridge
  top_k: 50
env:
  id: PutCarrotOnPlateInScene-v1
  pixels: true
  num_envs: 256
  max_steps: 80
  reward: grasp
  shader: default
rollout: {groups: 32, group_size: 8}
algorithm: {clip_high: 0.28}
optim: {lr: 1e-5, minibatch_decisions: 640, fixed_updates: true, weight_decay: 0.01}
engine: {batch_decisions: 32}
eval: {temperature: 0.6}
run: {steps: 200}
