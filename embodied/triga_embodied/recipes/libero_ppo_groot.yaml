# GR00T N1.7's action head with Flow-SDE and PPO on LIBERO, at RLinf's settings, which are for a small batch. Needs 1 x 80 GB.
defaults: [base, policy: groot, env: libero, algorithm: ppo, _self_]
policy:
  path: "nvidia/GR00T-N1.7-LIBERO:libero_${per_suite:{default: spatial, libero_object: object, libero_goal: goal, libero_10: 10, libero_90: unknown, several: unknown}}"
  embodiment: libero_sim
env:
  chunk: 16
  train_max_steps: "${per_suite:{default: 256, libero_goal: 320, libero_10: 480}}"
  num_envs: 8
rollout: {horizon: "${env.train_max_steps}"}
algorithm: {credit: decision, ratio: decision, dual_clip: 3}
optim: {lr: 5e-6, value_lr: 1e-4, minibatch_decisions: 32, beta2: 0.95, weight_decay: 0.01}
eval: {protocol: rlinf}
run: {steps: 200}
