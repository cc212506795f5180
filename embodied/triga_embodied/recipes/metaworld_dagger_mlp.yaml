# A perceptron learns MetaWorld's coffee-pull with DAgger, from the labels of the scripted expert. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: metaworld, algorithm: dagger, _self_]
env: {id: coffee-pull-v3, num_envs: 6, max_steps: 150, train_max_steps: 100}
policy: {activation: relu, log_std: -1.6, learn_std: false}
rollout: {groups: 6}
algorithm: {updates_per_decision: 1}
optim: {lr: 1e-3, minibatch_decisions: 128, decay: cosine, final_lr_fraction: 0.05}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 10, eval_every: 10}
