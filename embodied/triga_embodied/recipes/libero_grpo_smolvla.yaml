# SmolVLA's action expert with Flow-SDE and GRPO on LIBERO, at the settings of libero_grpo_pi0 on a smaller batch. Needs 1 x 24 GB.
defaults: [base, policy: smolvla, env: libero, algorithm: grpo, _self_]
policy: {path: HuggingFaceVLA/smolvla_libero, denoise_steps: 4}
env: {chunk: 5, num_envs: 32, train_max_steps: 240}
rollout: {groups: 16, group_size: 8}
algorithm: {ratio: decision}
optim: {lr: 5e-6, epochs: 2, minibatch_decisions: 512, beta2: 0.95, weight_decay: 0.01}
trainer: {frozen_cache_gb: 12}
eval: {protocol: openpi}
run: {steps: 200}
