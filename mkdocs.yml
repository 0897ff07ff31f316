site_name: ensemble_diag
site_description: Diagnose classifier ensembles from their saved predictions.
use_directory_urls: false # so that the site also opens as plain files
extra_css: [wide.css]
extra_javascript: [search.js]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
extra:
  # The hooks write this file. With this name in the list, the offline plugin adds no script from the network.
  polyfills: [iframe-worker-substitute.js]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - guides/submit.md
      - guides/paper.md
      - guides/training-loop.md
      - guides/multiple-choice.md
      - guides/groups.md
      - guides/guarantee.md
      - guides/cascade.md
      - guides/fraud.md
      - guides/long-tail.md
      - guides/large-zoo.md
      - guides/own-metric.md
  - Explanation:
      - pooling.md
      - intervals.md
      - blending.md
      - trust.md
      - decisions.md
      - papers.md
  - Reference:
      - api.md
      - command-line.md
      - your-predictions.md
      - your-files.md
      - metrics.md
      - report.md
      - serving.md
      - recipe-format.md
      - store-format.md
      - performance.md
      - demo-zoo.md
      - collecting.md
      - datasets.md
      - manifests.md
      - training.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # web fonts would need the network
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Use the dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Use the light theme }

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search:
      separator: '[\s\-,:=()\[\]"/]+|\.(?!\d)' # so that each name in a line of code is a word
  - offline
  - mkdocstrings:
      custom_templates: docs/templates
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 80
            merge_init_into_class: true
            members_order: source
            group_by_category: false
            filters: ["!^_"]
