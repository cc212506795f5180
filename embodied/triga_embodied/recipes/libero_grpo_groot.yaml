# GR00T N1.7's action head with Flow-SDE and GRPO on LIBERO, at the settings of libero_grpo_pi0 on a smaller batch. Needs 8 x 80 GB.
defaults: [base, policy: groot, env: libero, algorithm: grpo, _self_]
policy:
  path: "nvidia/GR00T-N1.7-LIBERO:libero_${per_suite:{default: spatial, libero_object: object, libero_goal: goal, libero_10: 10, libero_90: unknown, several: unknown}}"
  embodiment: libero_sim
env:
  chunk: 16
  train_max_steps: "${per_suite:{default: 256, libero_goal: 320, libero_10: 480}}"
  num_envs: 64
rollout: {groups: 32, group_size: 8}
algorithm: {ratio: decision}
optim:
  lr: 5e-6
  epochs: 2
  minibatch_decisions: 512
  fixed_updates: true
  beta2: 0.95
  weight_decay: 0.01
eval: {protocol: rlinf}
run: {steps: 200}
