# OpenVLA-OFT with PPO on BEHAVIOR, at RLinf's settings. Set policy.path. Needs 8 x 80 GB, with ray tracing for the env.
# The checkpoint must have been fine-tuned on the R1Pro's 23 controls. None that is published could be cited.
defaults: [base, policy: openvla_oft, env: behavior, algorithm: ppo, _self_]
policy: {cameras: 3, resize: bicubic, crop: 0.9, stop_token: false}
env: {chunk: 8, num_envs: 2, train_max_steps: 2000}
rollout: {groups: 16}
algorithm: {credit: decision, clip_high: 0.28}
optim: {lr: 1e-4, value_lr: 3e-3, minibatch_decisions: 160, max_grad_norm: 10, weight_decay: 0.01}
trainer: {gradient_checkpointing: true, microbatch_tokens: 16384}
run: {steps: 200}
