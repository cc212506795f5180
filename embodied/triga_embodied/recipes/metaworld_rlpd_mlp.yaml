# A perceptron opens MetaWorld's drawer from a sparse reward and 20 demonstrations, with RLPD. Set replay.demonstrations. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: metaworld, algorithm: rlpd, _self_]
env: {id: drawer-open-v3, sparse: true, early_end: terminate, max_steps: 200, train_max_steps: 120, chunk: 4, num_envs: 4, processes: 1}
policy: {activation: relu, log_std: 0}
rollout: {horizon: 40}
algorithm: {gamma: 0.98, tau: 0.02, critic_width: 64, initial_alpha: 0.01, updates_per_decision: 2, actor_every: 2}
optim: {lr: 1e-3, minibatch_decisions: 128, decay: linear}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 90, eval_every: 90, save_every: 20}
