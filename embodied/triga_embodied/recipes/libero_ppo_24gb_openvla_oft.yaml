# libero_ppo_openvla_oft on half of its batch, a few decisions at a time. Needs 1 x 24 GB.
defaults: [libero_ppo_openvla_oft, _self_]
env: {num_envs: 8, processes: 2}
rollout: {groups: 32}
trainer: {microbatch_tokens: 1024}
