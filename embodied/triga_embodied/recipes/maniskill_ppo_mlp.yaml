# A perceptron pushes a cube to a goal, with PPO from state. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: maniskill, algorithm: ppo, _self_]
env: {id: PushCube-v1, num_envs: 16, stop_early: false, kwargs: {control_mode: pd_joint_delta_pos}}
rollout: {horizon: 125}
algorithm: {gamma: 0.8, gae_lambda: 0.9, value_clip: null}
optim: {lr: 1e-3, epochs: 10, minibatch_decisions: 250, max_grad_norm: 0.5, decay: linear, decay_steps: 70}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 70, eval_every: 70}
