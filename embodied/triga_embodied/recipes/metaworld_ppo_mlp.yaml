# A perceptron moves a Sawyer's gripper to a goal in MetaWorld, with PPO from state. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: metaworld, algorithm: ppo, _self_]
env: {id: reach-v3, num_envs: 20, train_max_steps: 100}
rollout: {horizon: 100}
algorithm: {credit: action, ratio: action, gamma: 0.95, gae_lambda: 0.9, value_clip: null}
optim: {lr: 1e-3, value_lr: 3e-3, epochs: 8, minibatch_decisions: 250, max_grad_norm: 0.5, decay: linear, decay_steps: 35}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 35, eval_every: 35}
