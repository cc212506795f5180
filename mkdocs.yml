site_name: Triga
theme: {name: material, font: false}
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: "*.py"
validation: {anchors: warn}
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true, toc_depth: 3}}]
nav:
  - Start: index.md
  - Tutorials:
      - A VLA: tutorials/vla.md
      - Your own ManiSkill task: tutorials/maniskill.md
      - GRPO on your own data: tutorials/grpo.md
      - A comparison of seeds: tutorials/research.md
  - Studying a run: research.md
  - Stopping and resuming: resuming.md
  - Choosing an algorithm: choosing.md
  - Policy gradients: algorithms.md
  - Robots: robots.md
  - LeRobot's policies: lerobot.md
  - Maths: maths.md
  - Speed on a GPU: gpu.md
  - Clusters: clusters.md
  - Extending: extending.md
  - Settings: config.md
  - Coming from elsewhere: migrating.md
  - Glossary: glossary.md
  - Concepts: concepts.md
  - A tour of the code: tour.md
  - Results: results.md
