site_name: ensemble_diag
site_description: Diagnose classifier ensembles from their saved predictions.
use_directory_urls: false # so that the site also opens as plain files
extra_css: [wide.css]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Getting data in:
      - your-predictions.md
      - your-files.md
      - out-of-fold.md
      - collecting.md
      - training.md
      - datasets.md
      - manifests.md
      - demo-zoo.md
  - Analyses:
      - concepts.md
      - ensembles.md
      - metrics.md
      - decomposition.md
      - diversity.md
      - comparison.md
      - leaderboard.md
      - groups.md
      - calibration.md
      - guarantees.md
      - confidence.md
      - long-tail.md
      - shift.md
      - mistakes.md
      - selection.md
      - serving.md
  - Showing results:
      - report.md
      - plots.md
  - Reference:
      - api.md
      - command-line.md
      - store-format.md
      - performance.md
      - scale.md
  - papers.md
  - contributing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # web fonts would need the network
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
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
