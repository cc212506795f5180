# π0.5's action expert with Flow-SDE and PPO on LIBERO, at RLinf's settings. Needs 8 x 80 GB.
defaults: [base, policy: pi05, env: libero, algorithm: ppo, _self_]
policy:
  path: RLinf/RLinf-Pi05-LIBERO-SFT
  horizon: 10
  state_in_prompt: false
  denoise_steps: 3
env: {chunk: 5, num_envs: 64, train_max_steps: 240}
rollout: {groups: 512}
algorithm: {credit: decision, ratio: decision}
optim: {lr: 5e-6, value_lr: 1e-4, epochs: 1, minibatch_decisions: 2048, beta2: 0.95, weight_decay: 0.01}
trainer: {frozen_cache_gb: 36}
eval: {protocol: openpi}
run: {steps: 200}
