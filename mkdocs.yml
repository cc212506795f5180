site_name: Triga
theme: {name: material, font: false}
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: "*.py"
validation: {anchors: warn}
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true, toc_depth: 3}}]
nav:
  - Start: index.md
  - Concepts: concepts.md
  - Robots: robots.md
  - Maths: maths.md
  - Clusters: clusters.md
  - Extending: extending.md
  - Settings: config.md
  - Coming from elsewhere: migrating.md
  - Results: results.md
