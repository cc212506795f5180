# A small flow policy imitates what `triga record` wrote, and is evaluated on MetaWorld's reach. Set env.id. Needs 2 CPU cores.
defaults: [base, policy: flow_mlp, env: demonstrations, algorithm: sft, _self_]
env: {pixels: false, chunk: 4, num_envs: 256}
policy: {width: 128}
rollout: {groups: 2048}
optim: {lr: 2e-3, epochs: 16, minibatch_decisions: 256, decay: cosine}
trainer: {precision: float32}
eval:
  record: 2
  sets:
    metaworld: {env: {name: metaworld, id: reach-v3, max_steps: 100}}
run: {steps: 12, eval_every: 12}
