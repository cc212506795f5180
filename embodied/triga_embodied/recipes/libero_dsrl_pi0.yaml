# A small actor steers a frozen π0 on LIBERO, with DSRL. Needs 1 x 24 GB.
defaults: [base, policy: pi0, env: libero, algorithm: dsrl, _self_]
policy:
  path: "${per_suite:{default: RLinf/RLinf-Pi0-LIBERO-Spatial-Object-Goal-SFT, libero_10: RLinf/RLinf-Pi0-LIBERO-Long-SFT, libero_90: unknown}}"
  delta_dims: 6
  denoise_steps: 4
  steer_bound: 1
env:
  chunk: "${per_suite:{default: 5, libero_10: 10}}"
  train_max_steps: "${per_suite:{default: 240, libero_goal: 320, libero_10: 480}}"
  num_envs: 16
rollout: {groups: 16}
algorithm: {gamma: 0.999, updates_per_decision: 1, critic_width: 128, initial_alpha: 0.01}
replay: {limit_gb: 8, start_decisions: 500}
optim: {lr: 1e-4, value_lr: 3e-4}
eval: {protocol: openpi}
run: {steps: 500, save_every: 25, eval_every: 50}
