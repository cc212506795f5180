defaults:
- text
- policy: causal_lm
- env: problems
- algorithm: grpo
- _self_
- override engine: hf
- override trainer: fsdp
- override placement: collocated
policy:
  name: causal_lm
  compile: null
  path: model
  tokenizer: null
  lora_rank: 2
  lora_alpha: null
  trust_remote_code: false
  thinking: null
  vision_tower: true
  image_options: {}
env:
  name: problems
  num_envs: null
  shards: null
algorithm:
  name: grpo
  id: null
  kwargs: {}
  advantage: group
  credit: action
  gamma: 0.99
  gae_lambda: 0.95
  at_time_limit: auto
  group_std: true
  normalize: false
  resample_rounds: 0
  ratio: token
  ratio_per_token: false
  surrogate: ppo
  sapo_tau_positive: 1.0
  sapo_tau_negative: 1.05
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  importance_cap: null
  target_kl: null
  aggregation: episode_mean
  loss: null
  kl_coef: 0.0
  kl_in: loss
  kl_estimator: k3
  entropy_coef: 0.0
  value_coef: 1.0
  value_clip: 0.2
  huber_delta: 10.0
engine:
  name: hf
  batch_decisions: 128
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
  save_every: 20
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
  allow:
  - train_on_eval
rollout:
  groups: 2
  group_size: 4
  horizon: null
  temperature: 1.0
  shuffle: true
  record: null
  max_new_tokens: 4
  turns: 1
  stop: []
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
  warmup_fraction: 0.0
  decay: constant
  decay_steps: null
  final_lr_fraction: 0.1
  critic_only_steps: 0
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  max_grad_norm: 1.0
eval:
  episodes: null
  samples: 1
  protocol: null
  temperature: null
  record: 0
  record_all: false
  sets: {}
  top_p: 1.0
  top_k: null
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
data:
  train: data
  eval: null
  question_key: null
  answer_key: null
  image_key: null
  context_keys: null
  list_choices: true
  prefill: false
  decimal_comma: null
  drop_unanswered: false
  chat: true
  instruction: ''
  max_prompt_tokens: 1024
  max_loaded_rows: 50000
reward:
  function: reward.py:reward
  weights: null
  kwargs: {}
  success_at: 1.0
  overlong_tokens: 0
  overlong_penalty: 1.0
  processes: 0
  answer: auto
  grader_timeout_s: 5.0
  grader_memory_mb: 1024
tools: []
