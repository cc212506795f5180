# SmolVLA's action expert with Flow-SDE and PPO on LIBERO, at the settings of libero_ppo_pi0 on a smaller batch. Needs 1 x 24 GB.
defaults: [base, policy: smolvla, env: libero, algorithm: ppo, _self_]
policy: {path: HuggingFaceVLA/smolvla_libero, denoise_steps: 4}
env: {chunk: 5, num_envs: 32, train_max_steps: 240}
rollout: {groups: 128}
algorithm: {credit: decision, ratio: decision}
optim: {lr: 5e-6, value_lr: 1e-4, epochs: 4, minibatch_decisions: 512, beta2: 0.95, weight_decay: 0.01}
trainer: {frozen_cache_gb: 12}
eval: {protocol: openpi}
run: {steps: 200}
