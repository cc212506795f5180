# OpenVLA with LoRA imitates LIBERO's demonstrations, or any in env.id, at its authors' settings. Needs 1 x 80 GB.
defaults: [base, policy: openvla, env: demonstrations, algorithm: sft, _self_]
policy:
  path: openvla/openvla-7b
  lora_rank: 32
  lora_alpha: 16
  statistics: fit
  statistics_key: libero_spatial
  resize: jpeg_lanczos
  augment: openvla
  crop: 0.9
  gripper: libero
env: {id: physical-intelligence/libero, num_envs: 64}
rollout: {groups: 1024}
optim: {lr: 5e-4, minibatch_decisions: 16, weight_decay: 0.01}
run: {steps: 1000, save_every: 50}
