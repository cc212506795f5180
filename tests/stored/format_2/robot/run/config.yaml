defaults:
- base
- policy: mlp
- env: gymnasium
- algorithm: ppo
- _self_
- override engine: hf
- override trainer: fsdp
- override placement: single
policy:
  name: mlp
  compile: null
  width: 8
  log_std: -0.5
  learn_std: true
env:
  name: gymnasium
  num_envs: 2
  shards: 1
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
  instructions: null
  instructions_hint: null
  plugin: null
  kwargs: {}
  camera: null
  cameras: by_name
algorithm:
  name: ppo
  advantage: gae
  credit: action
  gamma: 0.98
  gae_lambda: 0.9
  group_std: true
  normalize: true
  resample_rounds: 0
  ratio: action
  ratio_per_token: false
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  importance_cap: null
  aggregation: mean
  loss: null
  kl_coef: 0.0
  kl_in: loss
  kl_estimator: k3
  entropy_coef: 0.0
  value_coef: 1.0
  value_clip: null
  huber_delta: 10.0
engine:
  name: hf
  batch_decisions: 256
  tensor_parallel: 1
trainer:
  name: fsdp
  precision: float32
  microbatch_tokens: 4096
  gradient_checkpointing: false
  max_logprob_gap: 0.1
  bucket_mb: 256.0
  shard_size: null
  cpu_offload: false
  frozen_cache_gb: 8.0
placement:
  name: single
  trainer: null
  engine: null
  env: null
  take_turns: false
cluster:
  nodes: null
  gpus_per_node: null
  wait_s: 600.0
run:
  dir: run
  steps: 2
  epochs: null
  seed: 0
  save_every: 10
  keep_checkpoints: 1
  eval_every: 2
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
warmup:
  episodes: 0
  epochs: 1
  minibatch_decisions: 32
  lr: 0.0001
optim:
  lr: 0.001
  value_lr: 0.003
  epochs: 2
  minibatch_decisions: 256
  warmup_steps: 0
  decay: linear
  decay_steps: 30
  final_lr_fraction: 0.1
  critic_only_steps: 0
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 0.8
eval:
  episodes: 2
  samples: 1
  protocol: null
  temperature: null
  record: 0
log:
  tensorboard: false
  wandb: false
  project: triga
smoke: false
