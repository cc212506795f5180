defaults: [base, policy: sleeper, env: synthetic, algorithm: ppo, _self_]
rollout: {shuffle: false}
run: {eval_every: 0, save_every: 0}
