# A CNN opens MetaWorld's drawer, which it sees only through the camera, with DAgger. Needs 2 CPU cores.
defaults: [base, policy: cnn, env: metaworld, algorithm: dagger, _self_]
env: {id: drawer-open-v3, pixels: true, image_size: 64, chunk: 5, num_envs: 8, max_steps: 120}
policy: {log_std: -1.6, learn_std: false}
rollout: {groups: 8}
algorithm: {updates_per_decision: 1}
optim: {lr: 1e-3, minibatch_decisions: 32, decay: cosine, final_lr_fraction: 0.05}
trainer: {precision: float32}
eval: {record: 2}
run: {steps: 12, eval_every: 12}
