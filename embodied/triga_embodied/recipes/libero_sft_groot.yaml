# GR00T N1.7's action head imitates LIBERO's demonstrations or any in env.id, as a new embodiment. Needs 1 x 80 GB.
defaults: [base, policy: groot, env: demonstrations, algorithm: sft, _self_]
policy: {path: nvidia/GR00T-N1.7-3B, embodiment: new_embodiment, statistics: fit}
env: {id: HuggingFaceVLA/libero, chunk: 16, num_envs: 64}
rollout: {groups: 1024}
optim: {lr: 1e-4, minibatch_decisions: 32, weight_decay: 1e-5, warmup_fraction: 0.05, decay: cosine, final_lr_fraction: 0}
run: {steps: 625, save_every: 50}
