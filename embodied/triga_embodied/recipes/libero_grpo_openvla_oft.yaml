# OpenVLA-OFT, trained whole, with GRPO on LIBERO, at RLinf's settings. Needs 8 x 80 GB.
defaults: [base, policy: openvla_oft, env: libero, algorithm: grpo, _self_]
policy:
  path: Haozhan72/Openvla-oft-SFT-libero-spatial-traj1
  statistics_key: libero_spatial
  resize: bicubic
  gripper: libero
  stop_token: false
env: {chunk: 8, num_envs: 64, train_max_steps: 512, wrist_camera: false}
rollout: {groups: 128, group_size: 8, temperature: 1.6}
algorithm: {clip_high: 0.28}
optim: {lr: 2e-5, minibatch_decisions: 16384, weight_decay: 0.01}
eval: {protocol: rlinf}
run: {steps: 200}
