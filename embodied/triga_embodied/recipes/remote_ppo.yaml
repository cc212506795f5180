# PPO on the episodes of robots that call the policy. Set run.init_from, which gives that policy. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: remote, algorithm: ppo, _self_]
rollout: {groups: 16}
algorithm: {credit: decision, ratio: decision, gamma: 0.97, gae_lambda: 0.9, value_clip: null, target_kl: 0.05}
optim: {lr: 5e-4, value_lr: 3e-3, epochs: 8, minibatch_decisions: 256}
trainer: {precision: float32}
run: {steps: 200}
