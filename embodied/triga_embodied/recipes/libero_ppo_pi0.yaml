# π0's action expert with Flow-SDE and PPO on LIBERO, at RLinf's settings for the suite. Needs 8 x 80 GB.
defaults: [base, policy: pi0, env: libero, algorithm: ppo, _self_]
policy:
  path: "${per_suite:{default: RLinf/RLinf-Pi0-LIBERO-Spatial-Object-Goal-SFT, libero_10: RLinf/RLinf-Pi0-LIBERO-Long-SFT, libero_90: unknown}}"
  delta_dims: 6
  denoise_steps: 4
env:
  chunk: "${per_suite:{default: 5, libero_10: 10}}"
  train_max_steps: "${per_suite:{default: 240, libero_goal: 320, libero_10: 480}}"
  num_envs: 64
rollout: {groups: 512}
algorithm: {credit: decision, ratio: decision, aggregation: episode_mean}
optim:
  lr: 5e-6
  value_lr: 1e-4
  epochs: 4
  minibatch_decisions: 2048
  fixed_updates: true
  beta2: 0.95
  weight_decay: 0.01
  max_grad_norm: "${per_suite:{default: 1, libero_10: 2}}"
eval: {protocol: rlinf}
run: {steps: 200}
