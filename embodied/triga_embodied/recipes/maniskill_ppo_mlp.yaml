# A perceptron pushes a cube to a goal, with PPO from state. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: maniskill, algorithm: ppo, _self_]
env:
  id: PushCube-v1
  device: cpu
  num_envs: 20
  train_max_steps: 20
  early_end: truncate
  kwargs: {control_mode: pd_joint_delta_pos}
rollout: {horizon: 50}
algorithm: {credit: action, ratio: action, gamma: 0.8, gae_lambda: 0.9, value_clip: null}
optim: {lr: 1e-3, epochs: 8, minibatch_decisions: 250, max_grad_norm: 0.5, decay: linear, decay_steps: 90}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 90, eval_every: 90}
