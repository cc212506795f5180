# A perceptron imitates what `triga record` wrote, and is evaluated on MetaWorld's reach as it trains. Set env.id. Needs 2 CPU cores.
defaults: [base, policy: mlp, env: demonstrations, algorithm: sft, _self_]
env: {pixels: false, num_envs: 256}
policy: {learn_std: false}
rollout: {groups: 1024}
optim: {lr: 1e-3, epochs: 4, minibatch_decisions: 128, decay: cosine, decay_steps: 20}
trainer: {precision: float32}
eval:
  record: 2
  sets:
    metaworld: {env: {name: metaworld, id: reach-v3, max_steps: 100}}
run: {steps: 20, eval_every: 20}
