defaults: [base, policy: pi0, env: signal, algorithm: ppo, _self_]
env: {chunk: 5, steps: 10}
rollout: {groups: 1, group_size: 3}
optim: {lr: 1e-3}
trainer: {precision: float32}
run: {steps: 1, eval_every: 0}
