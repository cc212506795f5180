defaults:
- base
- policy: mlp
- env: gymnasium
- algorithm: ppo
- _self_
- override engine: hf
- override trainer: fsdp
- override placement: collocated
policy:
  name: mlp
  compile: null
  width: 8
  log_std: -0.5
  learn_std: true
  weights: null
  squash: null
  steer: null
  steer_bound: 1.5
  steer_width: 128
  head: gaussian
  denoise_steps: 4
  flow_target: actions
  normalize_actions: true
  noise_level: 0.5
  noisy_step: null
  activation: tanh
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
  name: ppo
  id: null
  kwargs: {}
  advantage: gae
  credit: action
  gamma: 0.98
  gae_lambda: 0.9
  at_time_limit: auto
  group_std: true
  normalize: true
  resample_rounds: 0
  ratio: action
  ratio_per_token: false
  surrogate: ppo
  sapo_tau_positive: 1.0
  sapo_tau_negative: 1.05
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  importance_cap: null
  target_kl: null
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
  dir: null
  steps: 2
  epochs: null
  seed: 0
  init_from: null
  save_every: 10
  keep_checkpoints: 1
  keep_best: false
  eval_every: 2
  max_lag: 0
  max_restarts: 3
  max_bad_steps: 3
  outlier_ratio: 10000.0
  stop_grace_s: 10.0
  silence_s: 30.0
  timeout_s: 3600.0
  allow: []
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
  value_lr: 0.003
  epochs: 2
  minibatch_decisions: 256
  warmup_steps: 0
  warmup_fraction: 0.0
  decay: linear
  decay_steps: null
  final_lr_fraction: 0.1
  critic_only_steps: 0
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 0.5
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
  start_decisions: 0
  demonstrations: null
  demonstration_share: 0.5
teacher:
  path: null
  policy: {}
  microbatch_tokens: 8192
