# A perceptron swings up Pendulum with SAC. Set env.id to any Gymnasium environment with continuous actions. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: gymnasium, algorithm: sac, _self_]
env: {id: Pendulum-v1, num_envs: 4, processes: 1}
policy: {activation: relu, log_std: 0}
rollout: {horizon: 25}
algorithm: {gamma: 0.98, tau: 0.02, critic_width: 128}
replay: {start_decisions: 200}
optim: {lr: 1e-3, minibatch_decisions: 128}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 50, eval_every: 50, save_every: 20}
