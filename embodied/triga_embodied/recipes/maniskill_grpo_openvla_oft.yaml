# OpenVLA-OFT with LoRA and GRPO on ManiSkill's Bridge tasks, at RLinf's settings. Needs 8 x 80 GB.
defaults: [base, policy: openvla_oft, env: maniskill, algorithm: grpo, _self_, override placement: hybrid]
policy:
  path: RLinf/RLinf-OpenVLAOFT-ManiSkill-Base-Main+RLinf/RLinf-OpenVLAOFT-ManiSkill-Base-Lora
  lora_rank: 32
  statistics_key: bridge_orig
  resize: bicubic
  gripper: bridge
  stop_token: false
env:
  id: PutCarrotOnPlateInScene-v1
  pixels: true
  chunk: 8
  num_envs: 256
  max_steps: 80
  reward: grasp
  shader: default
rollout: {groups: 32, group_size: 8}
algorithm: {clip_high: 0.28}
optim: {lr: 1e-4, minibatch_decisions: 640, fixed_updates: true, max_grad_norm: 10, weight_decay: 0.01}
engine: {batch_decisions: 64}
eval: {temperature: 0.6}
run: {steps: 200}
