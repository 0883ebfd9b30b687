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
  - Start: index.md
  - Hide a concept in features:
      - Erase a concept: erasing.md
      - Check that it is gone: scorecard.md
      - Embed and export: export.md
  - Make sources comparable: sources.md
  - Keep a concept out while training: training.md
  - Remove a concept inside a model: models.md
  - Steer a language model: steering.md
  - Find concepts without labels: discover.md
  - The papers:
      - Describe and edit concepts: tcr.md
      - Transfer concepts: transfer.md
      - Audit an erasure: audit.md
      - Reproducing the papers: papers.md
  - Reference:
      - API: api.md
      - Command line: command-line.md
      - Inputs: inputs.md
      - Erasers: erasers.md
      - Saved files: files.md
      - Scale and precision: scale.md
      - Results: results.md
      - Speed: speed.md
      - Limits: limits.md
  - Project:
      - Internals: internals.md
      - Contributing: contributing.md
