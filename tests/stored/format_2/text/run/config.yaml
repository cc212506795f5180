defaults:
- text
- policy: causal_lm
- env: problems
- algorithm: grpo
- _self_
- override engine: hf
- override trainer: fsdp
- override placement: single
policy:
  name: causal_lm
  compile: null
  path: model
  tokenizer: null
  lora_rank: 2
  lora_alpha: null
  trust_remote_code: false
  thinking: null
  image_options: {}
env:
  name: problems
  num_envs: null
  shards: 1
algorithm:
  name: grpo
  advantage: group
  credit: action
  gamma: 0.99
  gae_lambda: 0.95
  group_std: true
  normalize: false
  resample_rounds: 0
  ratio: token
  ratio_per_token: false
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  importance_cap: null
  aggregation: episode_mean
  loss: null
  kl_coef: 0.1
  kl_in: loss
  kl_estimator: k3
  entropy_coef: 0.0
  value_coef: 1.0
  value_clip: 0.2
  huber_delta: 10.0
engine:
  name: hf
  batch_decisions: 64
  tensor_parallel: 1
trainer:
  name: fsdp
  precision: float32
  microbatch_tokens: 4096
  gradient_checkpointing: true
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
  save_every: 20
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
  groups: 2
  group_size: 4
  horizon: null
  temperature: 1.0
  shuffle: true
  max_new_tokens: 4
  turns: 1
warmup:
  episodes: 0
  epochs: 1
  minibatch_decisions: 32
  lr: 0.0001
optim:
  lr: 0.01
  value_lr: null
  epochs: 1
  minibatch_decisions: null
  warmup_steps: 0
  decay: constant
  decay_steps: null
  final_lr_fraction: 0.1
  critic_only_steps: 0
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  max_grad_norm: 0.8
eval:
  episodes: null
  samples: 1
  protocol: null
  temperature: null
  record: 1
log:
  tensorboard: false
  wandb: false
  project: triga
smoke: false
data:
  train: data
  eval: null
  question_key: null
  answer_key: null
  image_key: null
  decimal_comma: null
  drop_unanswered: false
  chat: true
  instruction: ''
  max_prompt_tokens: 1024
reward:
  function: reward.py:reward
  weights: null
  processes: 0
  answer: marked
  grader_timeout_s: 5.0
  grader_memory_mb: 1024
tools: []
