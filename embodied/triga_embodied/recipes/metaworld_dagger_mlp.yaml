# A perceptron learns MetaWorld's pick-place with DAgger, from the labels of the scripted expert. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: metaworld, algorithm: dagger, _self_]
env: {id: pick-place-v3, num_envs: 4, max_steps: 150}
policy: {activation: relu, log_std: -2, learn_std: false}
rollout: {groups: 2}
algorithm: {updates_per_decision: 0.5}
optim: {lr: 1e-3, minibatch_decisions: 128, decay: cosine}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 30, eval_every: 30}
