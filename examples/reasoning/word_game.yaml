# SmolLM2-135M learns to read the hints in word_game.py, on two CPU cores. Run it from Triga's folder.
defaults: [text_grpo, _self_]
policy: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
env: {id: "examples/reasoning/word_game.py:WordGame"}
data: {max_prompt_tokens: 32}
rollout: {groups: 4, group_size: 8, max_new_tokens: 6, turns: 2}
optim: {lr: 1e-5, weight_decay: 0}
trainer: {precision: float32, gradient_checkpointing: false}
eval: {sets: {blank: {env: {kwargs: {blank: true}}}}} # the control, in which the replies say nothing
run: {steps: 30, eval_every: 30, save_every: 30}
