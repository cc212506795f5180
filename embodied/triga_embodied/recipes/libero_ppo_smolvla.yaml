# SmolVLA's action expert with Flow-SDE and PPO on LIBERO, at the settings of libero_ppo_pi0 on a smaller batch. Needs 1 x 24 GB.
defaults: [base, policy: smolvla, env: libero, algorithm: ppo, _self_]
policy: {path: HuggingFaceVLA/smolvla_libero, denoise_steps: 4}
env:
  chunk: "${per_suite:{default: 5, libero_10: 10}}"
  train_max_steps: "${per_suite:{default: 240, libero_goal: 320, libero_10: 480}}"
  num_envs: 32
rollout: {groups: 128}
algorithm: {credit: decision, ratio: decision, aggregation: episode_mean}
optim:
  lr: 5e-6
  value_lr: 1e-4
  epochs: 4
  minibatch_decisions: 512
  fixed_updates: true
  beta2: 0.95
  weight_decay: 0.01
trainer: {frozen_cache_gb: 12}
eval: {protocol: openpi}
run: {steps: 200}
