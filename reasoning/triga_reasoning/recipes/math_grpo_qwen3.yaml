# Qwen3-8B, not thinking, with GRPO on MATH-lighteval, from ModelScope, at ChatLearn's settings, with vLLM. Needs 8 x 80 GB.
defaults: [text, policy: causal_lm, env: problems, algorithm: grpo, _self_, override engine: vllm]
policy: {path: "modelscope:Qwen/Qwen3-8B", thinking: false}
data: {train: "modelscope:AI-ModelScope/MATH-lighteval", drop_unanswered: true}
env: {shards: 2}
rollout: {groups: 64, group_size: 32, max_new_tokens: 2048}
optim: {lr: 2e-6}
eval: {temperature: 0.6}
run: {allow: [partial_eval], steps: 200, save_every: 20, eval_every: 20}
