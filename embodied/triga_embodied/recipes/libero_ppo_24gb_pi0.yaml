# libero_ppo_pi0 on a quarter of its batch. Needs 1 x 24 GB.
defaults: [libero_ppo_pi0, _self_]
env: {num_envs: 16, processes: 4}
rollout: {groups: 128}
optim: {minibatch_decisions: 512}
