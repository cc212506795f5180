# DSRL steers the frozen policy of metaworld_sft_flow on MetaWorld's reach. Set run.init_from. Needs 2 CPU cores.
defaults: [base, policy: flow_mlp, env: metaworld, algorithm: dsrl, _self_]
env: {id: reach-v3, max_steps: 100, chunk: 4, num_envs: 4, processes: 1}
rollout: {horizon: 100}
algorithm: {gamma: 0.95, tau: 0.02, critics: 2, critic_width: 128, updates_per_decision: 1}
replay: {start_decisions: 200}
optim: {lr: 1e-3, minibatch_decisions: 128}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 40, eval_every: 40, save_every: 20}
