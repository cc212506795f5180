# π0's action expert with Flow-SDE and GRPO on LIBERO, at RLinf's settings. Needs 8 x 80 GB.
defaults: [base, policy: pi0, env: libero, algorithm: grpo, _self_]
policy:
  path: RLinf/RLinf-Pi0-LIBERO-Spatial-Object-Goal-SFT
  delta_dims: 6
  denoise_steps: 4
env: {chunk: 5, num_envs: 64, train_max_steps: 240}
rollout: {groups: 64, group_size: 8}
algorithm: {ratio: decision}
optim: {lr: 5e-6, epochs: 2, minibatch_decisions: 2048, beta2: 0.95, weight_decay: 0.01}
trainer: {frozen_cache_gb: 36}
eval: {protocol: openpi}
run: {steps: 200}
