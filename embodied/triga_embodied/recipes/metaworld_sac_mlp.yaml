# A perceptron learns MetaWorld's reach from state, with SAC. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: metaworld, algorithm: sac, _self_]
env: {id: reach-v3, num_envs: 4, processes: 1, train_max_steps: 100}
policy: {activation: relu, log_std: 0}
rollout: {horizon: 25}
algorithm: {gamma: 0.9, tau: 0.02, critic_width: 128}
replay: {start_decisions: 400}
optim: {lr: 1e-3, minibatch_decisions: 128}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 160, eval_every: 160, save_every: 20}
