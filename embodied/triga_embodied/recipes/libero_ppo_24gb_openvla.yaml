# libero_ppo_openvla on a quarter of its batch, a few decisions at a time. Needs 1 x 24 GB.
defaults: [libero_ppo_openvla, _self_]
env: {num_envs: 4, processes: 2}
rollout: {groups: 32}
trainer: {microbatch_tokens: 1024}
