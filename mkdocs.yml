site_name: jaxnet
use_directory_urls: false  # so that site/ can also be read without a server
exclude_docs: tools/
hooks: [docs/tools/maths.py]
extra_css: [style.css]
theme:
  name: material
  font: false  # the site fetches nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: [Home: index.md, tutorial.md, migrating.md]
  - Guides: [networks.md, training.md, objectives.md, images.md, sequences.md, pretrained.md, long-runs.md, scale.md, inspection.md, interventions.md, tables.md, command-line.md, files.md]
  - Worked examples: [backpropagation.md, gallery.md, research.md, applications.md]
  - Reference:
      - Overview: api.md
      - Networks: reference/networks.md
      - Basic layers: reference/layers.md
      - Images: reference/images.md
      - Sequences: reference/sequences.md
      - Initializers: reference/initializers.md
      - Losses and penalties: reference/losses.md
      - Metrics: reference/metrics.md
      - Training: reference/training.md
      - Inspection: reference/inspection.md
      - Pretrained models: reference/pretrained.md
      - Files and export: reference/files.md
      - Tables: reference/tables.md
  - Project: [performance.md, architecture.md, contributing.md]
markdown_extensions:
  - attr_list
  - pymdownx.arithmatex: {generic: true, inline_syntax: [dollar], block_syntax: [dollar]}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search:
      separator: '[\s\-.,:()\[\]="`/]+'  # so that Dense finds jaxnet.Dense
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            group_by_category: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
