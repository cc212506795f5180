# OpenVLA with LoRA and PPO on LIBERO. It borrows maniskill_ppo_openvla's settings. Needs 8 x 80 GB.
defaults: [base, policy: openvla, env: libero, algorithm: ppo, _self_]
policy:
  path: "openvla/openvla-7b-finetuned-libero-${per_suite:{default: spatial, libero_object: object, libero_goal: goal, libero_10: 10, libero_90: unknown, several: unknown}}"
  lora_rank: 32
  statistics_key: "libero_${per_suite:{default: spatial, libero_object: object, libero_goal: goal, libero_10: 10}}"
  resize: jpeg_lanczos
  crop: 0.9
  gripper: libero
env: {num_envs: 64, wrist_camera: false}
rollout: {groups: 128}
algorithm: {ratio: action}
optim: {lr: 1e-4, value_lr: 3e-3, minibatch_decisions: 640, max_grad_norm: 10, weight_decay: 0.01}
run: {steps: 200}
