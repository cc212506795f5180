# π0's action expert with Flow-SDE and PPO on MetaWorld's 50 tasks, at RLinf's settings. Needs 8 x 80 GB.
defaults: [base, policy: pi0, env: metaworld, algorithm: ppo, _self_]
policy: {path: RLinf/RLinf-Pi0-MetaWorld-SFT, cameras: 1, horizon: 5, denoise_steps: 5}
env:
  id: MT50
  pixels: true
  image_size: 480
  effects: true
  chunk: 5
  train_max_steps: 100
  sparse: true
  early_end: terminate
  num_envs: 64
  instructions_hint: rlinf/envs/metaworld/metaworld_config.json in a clone of github.com/RLinf/RLinf
rollout: {groups: 512}
algorithm: {credit: decision, ratio: decision, aggregation: episode_mean}
optim: {lr: 1e-5, value_lr: 1e-4, epochs: 4, minibatch_decisions: 2048, fixed_updates: true, beta2: 0.95, weight_decay: 0.01}
eval: {protocol: rlinf}
run: {steps: 200}
