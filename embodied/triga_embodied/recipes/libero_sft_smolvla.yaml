# SmolVLA's action expert imitates LIBERO's demonstrations or any in env.id, at LeRobot's settings. Needs 1 x 24 GB.
# policy.path may also be a plain SmolVLM2, such as HuggingFaceTB/SmolVLM2-256M-Video-Instruct.
defaults: [base, policy: smolvla, env: demonstrations, algorithm: sft, _self_]
policy: {path: lerobot/smolvla_base, statistics: fit}
env: {id: HuggingFaceVLA/libero, chunk: 50, num_envs: 64}
rollout: {groups: 2048}
optim:
  lr: 1e-4
  minibatch_decisions: 64
  beta2: 0.95
  max_grad_norm: 10
  warmup_steps: 31
  decay: cosine
  decay_steps: 940
  final_lr_fraction: 0.025
run: {steps: 940, save_every: 50}
