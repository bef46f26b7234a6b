site_name: fitkit
strict: true
theme: readthedocs
markdown_extensions: [tables, fenced_code]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            docstring_options: {warnings: false}
nav:
  - Tutorial: index.md
  - training.md
  - data.md
  - tables.md
  - losses.md
  - metrics.md
  - callbacks.md
  - recipes.md
  - regularization.md
  - experiments.md
  - history.md
  - checkpoints.md
  - scaling.md
  - performance.md
  - integrations.md
  - keras.md
  - api.md
  - architecture.md
