site_name: Abreast
site_description: A PyTorch trainer that gives the same run on any number of devices
site_dir: build/site

theme:
  name: material
  # Use the reader's system fonts, so that none is downloaded.
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs

# `mkdocs build --strict` turns these warnings into errors.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - def_list
  - tables
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Start:
      - start/install.md
      - start/tutorial.md
      - start/from-lightning.md
      - start/from-transformers.md
      - start/your-own-loop.md
  - Guides:
      - Training:
          - guides/modules.md
          - guides/data.md
          - guides/metrics.md
          - guides/optimizers.md
          - guides/batch-losses.md
          - guides/callbacks.md
          - guides/logging.md
          - guides/checkpoints.md
          - Fine-tuning: guides/fine-tuning.md
      - Running:
          - guides/launching.md
          - guides/replacing-a-trainer.md
          - Notebooks: guides/notebooks.md
          - guides/clusters.md
          - guides/exact-runs.md
          - guides/checking-a-job.md
          - guides/debugging-a-hang.md
      - Scaling:
          - guides/data-parallel.md
          - guides/large-models.md
          - guides/context-and-experts.md
          - guides/memory.md
          - guides/backends.md
          - guides/plug-ins.md
  - Concepts:
      - concepts/guarantees.md
      - concepts/life-of-a-step.md
      - concepts/glossary.md
  - Reference:
      - reference/trainer.md
      - reference/command-line.md
      - reference/strategies.md
      - reference/checkpoint-format.md
      - reference/hardware.md
      - API:
          - abreast: reference/api.md
          - abreast.callbacks: reference/api/callbacks.md
          - abreast.data: reference/api/data.md
          - abreast.loggers: reference/api/loggers.md
          - abreast.recipes: reference/api/recipes.md
          - abreast.strategies: reference/api/strategies.md
          - abreast.testing: reference/api/testing.md
          - abreast.lightning: reference/api/lightning.md
  - Benchmarks:
      - benchmarks/speed.md
      - benchmarks/memory.md
      - benchmarks/checkpoints.md
      - benchmarks/scale.md
      - benchmarks/method.md
  - Internals:
      - internals/architecture.md
      - internals/schedules.md
      - internals/private-apis.md
      - internals/testing.md
      - internals/contributing.md
