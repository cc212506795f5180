# π0.5, trained whole, imitates LIBERO's demonstrations or any in env.id, at openpi's default settings. Set policy.path. Needs 8 x 80 GB.
# The authors publish their base model for JAX only: convert gs://openpi-assets/checkpoints/pi05_base first.
defaults: [base, policy: pi05, env: demonstrations, algorithm: sft, _self_]
policy:
  freeze: nothing
  augment: openpi
  statistics: fit
  statistics_key: physical-intelligence/libero
  horizon: 10
  state_in_prompt: false
env: {id: physical-intelligence/libero, chunk: 10, num_envs: 64}
rollout: {groups: 1024}
optim: {lr: 2.5e-5, minibatch_decisions: 32, beta2: 0.95, warmup_steps: 31, decay: cosine, decay_steps: 940}
run: {steps: 940, save_every: 50}
