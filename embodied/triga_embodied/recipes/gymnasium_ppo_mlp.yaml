# A perceptron balances CartPole with PPO. Set env.id to any Gymnasium environment, or to your own. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: gymnasium, algorithm: ppo, _self_]
env: {id: CartPole-v1, num_envs: 32}
policy: {width: 64}
rollout: {horizon: 64}
algorithm: {credit: action, ratio: action, gamma: 0.98, gae_lambda: 0.9, value_clip: null}
optim: {lr: 1e-3, value_lr: 3e-3, epochs: 8, minibatch_decisions: 256, max_grad_norm: 0.5, decay: linear, decay_steps: 30}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 30, eval_every: 30}
