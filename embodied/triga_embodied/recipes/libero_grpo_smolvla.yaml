# SmolVLA's action expert with Flow-SDE and GRPO on LIBERO, at the settings of libero_grpo_pi0 on a smaller batch. Needs 1 x 24 GB.
defaults: [base, policy: smolvla, env: libero, algorithm: grpo, _self_]
policy: {path: HuggingFaceVLA/smolvla_libero, denoise_steps: 4}
env:
  chunk: "${per_suite:{default: 5, libero_10: 10}}"
  train_max_steps: "${per_suite:{default: 240, libero_goal: 320, libero_10: 480}}"
  num_envs: 32
rollout: {groups: 16, group_size: 8}
algorithm: {ratio: decision}
optim:
  lr: 5e-6
  epochs: 2
  minibatch_decisions: 512
  fixed_updates: true
  beta2: 0.95
  weight_decay: 0.01
trainer: {frozen_cache_gb: 12}
eval: {protocol: openpi}
run: {steps: 200}
