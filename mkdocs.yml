site_name: tcrjax
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
hooks: [docs/api_page.py]
exclude_docs: "*.py\n__pycache__"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Quickstart: index.md
  - The ideas in pictures: ideas.md
  - How to:
      - Choose an eraser: choosing.md
      - Use the command line: command-line.md
      - Work with tables: tables.md
      - Embed texts and images: embed.md
      - Export an eraser: export.md
      - Erase inside a model: models.md
      - Describe: describing.md
      - Edit: editing.md
      - Check that it is gone: scorecard.md
      - Follow the paper's protocol: evaluation.md
      - Audit: audit.md
      - Transfer: transfer.md
      - Train with Flax: flax.md
      - Distil a classifier: distill.md
      - Use scikit-learn: sklearn.md
      - Handle real activations: precision.md
      - Scale up: scale.md
  - Reference:
      - API: api.md
      - Scores: scores.md
      - Erasers: erasers.md
      - Input files: input-files.md
      - Saved files: files.md
      - Limits: limits.md
  - Measured:
      - Results: results.md
      - The papers: papers.md
      - Speed: speed.md
  - Project:
      - Internals: internals.md
      - Contributing: contributing.md
