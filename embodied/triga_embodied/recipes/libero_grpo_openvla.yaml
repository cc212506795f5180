# OpenVLA, trained whole, with GRPO on LIBERO. It borrows maniskill_grpo_openvla's settings. Needs 8 x 80 GB.
defaults: [base, policy: openvla, env: libero, algorithm: grpo, _self_]
policy:
  path: "openvla/openvla-7b-finetuned-libero-${per_suite:{default: spatial, libero_object: object, libero_goal: goal, libero_10: 10, libero_90: unknown, several: unknown}}"
  statistics_key: "libero_${per_suite:{default: spatial, libero_object: object, libero_goal: goal, libero_10: 10}}"
  resize: jpeg_lanczos
  crop: 0.9
  gripper: libero
env: {num_envs: 64, wrist_camera: false}
rollout: {groups: 32, group_size: 8}
algorithm: {clip_high: 0.28}
optim: {lr: 1e-5, minibatch_decisions: 640, weight_decay: 0.01}
run: {steps: 200}
