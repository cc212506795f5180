# π0.5's action expert with Flow-SDE and GRPO on LIBERO, at RLinf's settings for the suite. Needs 8 x 80 GB.
defaults: [base, policy: pi05, env: libero, algorithm: grpo, _self_]
policy:
  path: RLinf/RLinf-Pi05-LIBERO-SFT
  horizon: 10
  state_in_prompt: false
  denoise_steps: "${per_suite:{default: 3, libero_object: 5, libero_goal: 5, libero_10: 4}}"
  noise_level: "${per_suite:{default: 0.5, libero_object: 0.3, libero_goal: 0.3}}"
env:
  chunk: "${per_suite:{default: 5, libero_10: 10}}"
  train_max_steps: "${per_suite:{default: 240, libero_goal: 320, libero_10: 480}}"
  num_envs: 64
rollout: {groups: 64, group_size: 8}
algorithm: {ratio: decision}
optim:
  lr: 5e-6
  epochs: "${per_suite:{default: 1, libero_10: 4}}"
  minibatch_decisions: 2048
  fixed_updates: true
  beta2: 0.95
  weight_decay: 0.01
eval: {protocol: rlinf}
run: {steps: 200}
