site_name: Triga
theme: {name: material, font: false}
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: "*.py"
validation: {anchors: warn, omitted_files: warn}
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true, toc_depth: 3}}]
nav:
  - Start:
      - A first run: index.md
      - Installing: start/installing.md
      - Commands, recipes and runs: start/running.md
      - Choosing an algorithm: start/choosing.md
      - Studying a run: start/studying.md
      - Stopping and resuming: start/resuming.md
      - Extending: start/extending.md
      - Coming from verl or RLinf: start/migrating.md
      - Troubleshooting: start/troubleshooting.md
  - Tutorials:
      - A VLA: tutorials/vla.md
      - Your own ManiSkill task: tutorials/maniskill.md
      - An arm that learns: tutorials/arm.md
      - GRPO on your own data: tutorials/grpo.md
      - A comparison of seeds: tutorials/research.md
  - Robots:
      - Robots: robots/index.md
      - Policies:
          - Small policies: robots/small-policies.md
          - Published VLAs: robots/vlas.md
          - OpenVLA: robots/openvla.md
          - OpenVLA-OFT: robots/openvla-oft.md
          - π0 and π0.5: robots/pi0.md
          - SmolVLA: robots/smolvla.md
          - GR00T N1.7: robots/groot.md
          - LeRobot's checkpoints: robots/lerobot.md
      - Simulators:
          - ManiSkill: robots/maniskill.md
          - LIBERO: robots/libero.md
          - MetaWorld: robots/metaworld.md
          - BEHAVIOR: robots/behavior.md
          - Gymnasium: robots/gymnasium.md
      - Demonstrations: robots/demonstrations.md
      - Evaluating: robots/evaluating.md
      - Exporting and serving: robots/serving.md
      - Your own robot: robots/remote.md
  - Language models:
      - Language models: language/index.md
      - Data: language/data.md
      - Rewards and the grader: language/rewards.md
      - Tools and text environments: language/tools.md
      - Agents: language/agents.md
      - vLLM and SGLang: language/engines.md
  - Scale:
      - One GPU: scale/gpu.md
      - Placement and lag: scale/placement.md
      - FSDP2 and Megatron: scale/trainers.md
      - Clusters: scale/clusters.md
  - Reference:
      - Recipes: reference/recipes.md
      - Settings: reference/settings.md
      - RLinf's keys: reference/rlinf.md
      - Python API: reference/api.md
      - Policy gradients: reference/algorithms.md
      - Learning from few episodes: reference/few-episodes.md
      - Metrics: reference/metrics.md
      - Glossary: reference/glossary.md
      - Results: reference/results.md
  - Contributing:
      - Concepts: contributing/concepts.md
      - A tour of the code: contributing/tour.md
