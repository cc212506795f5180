# libero_ppo_groot with LoRA on its action head, at a rate for that. Needs 1 x 24 GB.
defaults: [libero_ppo_groot, _self_]
policy: {lora_rank: 32}
env: {processes: 4}
optim: {lr: 5e-5}
