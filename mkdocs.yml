site_name: torch-corrmetrics
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_"]
nav:
  - Quick start: index.md
  - Which metric?: choosing.md
  - Guides:
      - Rules for every metric: behaviour.md
      - Distributed evaluation: distributed.md
      - Shape correspondence: correspondence.md
      - Shapes and their files: shapes.md
      - Protocols: protocols.md
      - Embeddings: embedding.md
      - Classes, densities and similarity: measures.md
      - Learned representations: representations.md
      - Reconstruction: reconstruction.md
      - Command line: cli.md
      - Maps on the command line: cli_maps.md
      - Files: files.md
      - Plots: plots.md
      - Coming from other libraries: migrating.md
  - Reference:
      - Correspondence: reference/correspondence.md
      - Embedding: reference/embedding.md
      - Reconstruction: reference/reconstruction.md
      - Undefined scores: reference/undefined.md
      - Plots and callback: reference/plots.md
      - Kernels: reference/kernels.md
  - Inside:
      - Backends: backends.md
      - GPUs: gpu.md
      - Performance: performance.md
      - Limits: limits.md
      - Architecture: architecture.md
