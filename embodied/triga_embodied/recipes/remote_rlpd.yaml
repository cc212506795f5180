# RLPD on the episodes of robots that call the policy, with a person's corrections. Set run.init_from, which gives that policy. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: remote, algorithm: rlpd, _self_]
policy: {activation: relu, log_std: 0}
rollout: {groups: 1}
algorithm: {gamma: 0.97, tau: 0.02, critic_width: 64, initial_alpha: 0.01, updates_per_decision: 4, actor_every: 2}
optim: {lr: 1e-3, minibatch_decisions: 128}
replay: {start_decisions: 50}
trainer: {precision: float32}
run: {steps: 500}
