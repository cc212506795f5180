defaults:
- base
- policy: mlp
- env: gymnasium
- algorithm: sac
- _self_
- override engine: hf
- override trainer: fsdp
- override placement: collocated
policy:
  name: mlp
  compile: null
  width: 8
  log_std: 0.0
  learn_std: true
  weights: null
  squash: null
  activation: relu
env:
  name: gymnasium
  num_envs: 2
  shards: null
  id: Pendulum-v1
  processes: 1
  python: null
  device: auto
  timeout_s: 60.0
  pixels: false
  chunk: 1
  max_steps: 10
  train_max_steps: null
  early_end: terminate
  blank_images: false
  video: scene
  instructions: null
  instructions_hint: null
  plugin: null
  kwargs: {}
  camera: null
  cameras: by_name
algorithm:
  name: sac
  id: null
  kwargs: {}
  updates_per_decision: 1.0
  gamma: 0.98
  tau: 0.02
  critics: 2
  target_critics: 2
  actor_value: min
  actor_every: 1
  critic_width: 8
  critic_layer_norm: false
  initial_alpha: 1.0
  target_entropy: -1.0
  entropy_in_targets: true
  shift_pixels: 4
engine:
  name: hf
  batch_decisions: 256
  tensor_parallel: 1
trainer:
  name: fsdp
  precision: float32
  microbatch_tokens: null
  gradient_checkpointing: null
  max_logprob_gap: 0.1
  bucket_mb: 256.0
  shard_size: null
  cpu_offload: false
  frozen_cache_gb: 8.0
placement:
  name: collocated
  trainer: null
  engine: null
  env: null
  take_turns: false
  teacher: null
cluster:
  nodes: null
  gpus_per_node: null
  gpu_gb: null
  wait_s: 600.0
run:
  dir: run
  steps: 2
  epochs: null
  seed: 0
  init_from: null
  save_every: 20
  keep_checkpoints: 1
  keep_best: false
  eval_every: 1
  max_lag: 0
  max_restarts: 3
  max_bad_steps: 3
  outlier_ratio: 10000.0
  stop_grace_s: 10.0
  silence_s: 30.0
  timeout_s: 3600.0
rollout:
  groups: 8
  group_size: 1
  horizon: 12
  temperature: 1.0
  shuffle: true
  record: null
warmup:
  episodes: 0
  epochs: 1
  minibatch_decisions: 32
  lr: 0.0001
optim:
  lr: 0.001
  value_lr: null
  epochs: 1
  minibatch_decisions: 16
  warmup_steps: 0
  warmup_fraction: 0.0
  decay: constant
  decay_steps: null
  final_lr_fraction: 0.1
  critic_only_steps: 0
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
eval:
  episodes: 2
  samples: 1
  protocol: null
  temperature: null
  record: 0
  record_all: false
  sets: {}
log:
  tensorboard: false
  wandb: false
  project: triga
smoke: false
replay:
  limit_gb: 4.0
  start_decisions: 16
  demonstrations: null
  demonstration_share: 0.5
teacher:
  path: null
  policy: {}
  microbatch_tokens: 8192
