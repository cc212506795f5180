# OpenVLA-OFT with LoRA and PPO on LIBERO. It borrows maniskill_ppo_openvla_oft's settings. Needs 8 x 80 GB.
defaults: [base, policy: openvla_oft, env: libero, algorithm: ppo, _self_]
policy:
  path: >-
    ${per_suite:{
    default: Haozhan72/Openvla-oft-SFT-libero-spatial-traj1,
    libero_object: Haozhan72/Openvla-oft-SFT-libero-object-traj1,
    libero_goal: Haozhan72/Openvla-oft-SFT-libero-goal-traj1,
    libero_10: Haozhan72/Openvla-oft-SFT-libero10-traj1,
    libero_90: RLinf/RLinf-OpenVLAOFT-LIBERO-90-Base-Lora+RLinf/RLinf-OpenVLAOFT-LIBERO-90-Base-Lora,
    several: RLinf/RLinf-OpenVLAOFT-LIBERO-130-Base-Lora+RLinf/RLinf-OpenVLAOFT-LIBERO-130-Base-Lora}}
  lora_rank: 32
  statistics_key: "libero_${per_suite:{default: spatial, libero_object: object, libero_goal: goal, libero_10: 10, libero_90: 90_no_noops_trajall, several: 130_no_noops_trajall}}"
  resize: bicubic
  gripper: libero
  stop_token: false
env: {chunk: 8, num_envs: 64, train_max_steps: 512, wrist_camera: false}
rollout: {groups: 64}
algorithm: {clip_high: 0.28, aggregation: episode_mean}
optim: {lr: 1e-4, value_lr: 3e-3, minibatch_decisions: 640, max_grad_norm: 10, weight_decay: 0.01}
eval: {protocol: rlinf}
run: {steps: 200}
