# OpenVLA-OFT with PPO on BEHAVIOR, at RLinf's settings. Needs 8 x 80 GB, with ray tracing for the env.
defaults: [base, policy: openvla_oft, env: behavior, algorithm: ppo, _self_]
policy:
  path: RLinf/RLinf-OpenVLAOFT-Behavior
  statistics_key: behavior_turn_on_radio
  cameras: 3
  resize: bicubic
  stop_token: false
  top_k: 50
env:
  chunk: 8
  num_envs: 8
  train_max_steps: 4000
  image_size: 720
  wrist_image_size: 480
  instructions_hint: rlinf/envs/behavior/behavior_task.jsonl in a clone of github.com/RLinf/RLinf
rollout: {groups: 64}
algorithm: {credit: decision, clip_high: 0.28, aggregation: episode_mean}
optim: {lr: 1e-4, value_lr: 3e-3, minibatch_decisions: 16, fixed_updates: true, max_grad_norm: 10, weight_decay: 0.01}
eval: {temperature: 0.6}
run: {steps: 200}
