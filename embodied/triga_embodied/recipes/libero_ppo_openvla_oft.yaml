# OpenVLA-OFT with LoRA and PPO on LIBERO. It borrows maniskill_ppo_openvla_oft's settings. Needs 8 x 80 GB.
defaults: [base, policy: openvla_oft, env: libero, algorithm: ppo, _self_]
policy:
  path: Haozhan72/Openvla-oft-SFT-libero-spatial-traj1
  lora_rank: 32
  statistics_key: libero_spatial
  resize: bicubic
  gripper: libero
  stop_token: false
env: {chunk: 8, num_envs: 64, train_max_steps: 512, wrist_camera: false}
rollout: {groups: 64}
algorithm: {clip_high: 0.28}
optim: {lr: 1e-4, value_lr: 3e-3, minibatch_decisions: 640, max_grad_norm: 10, weight_decay: 0.01}
eval: {protocol: rlinf}
run: {steps: 200}
