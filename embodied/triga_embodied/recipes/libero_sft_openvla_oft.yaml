# OpenVLA becomes OFT, with an L1 head, on LIBERO's demonstrations or any in env.id, at its authors' settings. Needs 8 x 80 GB.
defaults: [base, policy: openvla_oft, env: demonstrations, algorithm: sft, _self_]
policy:
  path: openvla/openvla-7b
  lora_rank: 32
  lora_alpha: 16
  statistics: fit
  statistics_key: libero_spatial
  resize: jpeg_lanczos
  augment: openvla
  crop: 0.9
  gripper: libero
  head: l1
  cameras: 2
  proprio: true
env: {id: physical-intelligence/libero, chunk: 8, num_envs: 64}
rollout: {groups: 1024}
optim: {lr: 5e-4, minibatch_decisions: 64, weight_decay: 0.01, decay: cosine, decay_steps: 9000}
run: {steps: 9000, save_every: 100}
