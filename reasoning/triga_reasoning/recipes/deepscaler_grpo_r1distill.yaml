# R1-Distill-Qwen-1.5B with GRPO and responses of up to 17,408 tokens, at RLinf's settings, with vLLM. Needs 8 x 80 GB.
# The data sets are Triga's choice, and not RLinf's.
defaults: [text, policy: causal_lm, env: problems, algorithm: grpo, _self_, override engine: vllm]
policy: {path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B}
data: {train: agentica-org/DeepScaleR-Preview-Dataset, eval: HuggingFaceH4/aime_2024, drop_unanswered: true}
env: {shards: 2}
rollout: {groups: 512, group_size: 8, max_new_tokens: 17408}
algorithm: {aggregation: mean}
optim: {lr: 2e-5, beta2: 0.95, eps: 1e-5, weight_decay: 0.05, max_grad_norm: 0.8, minibatch_decisions: 1024}
engine: {tensor_parallel: 2}
eval: {temperature: 0.6, samples: 32}
run: {steps: 500, save_every: 20, eval_every: 20, timeout_s: 14400}
