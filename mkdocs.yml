site_name: jaxnet
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Manual: [networks.md, training.md, objectives.md, images.md, sequences.md, pretrained.md, scale.md, inspection.md, tables.md, command-line.md, files.md]
  - Learn: [backpropagation.md, gallery.md, research.md, applications.md, migrating.md]
  - Reference: [api.md, performance.md, architecture.md, contributing.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            docstring_options: {warn_missing_types: false}
