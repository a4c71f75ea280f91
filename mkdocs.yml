# Zensical's settings, for `./run docs`. Pages are named from the repository's root: see
# docs/site_files.py.
site_name: jaxkernels
site_description: Fast, exact vision operators for JAX.
strict: true
use_directory_urls: false  # So that the built pages open without a server.
docs_dir: build/pages

nav:
  - Home: README.md
  - Whole models:
      - docs/accelerate.md
      - docs/narrow.md
      - docs/profiling.md
      - docs/serving.md
  - Operators:
      - docs/operators.md
      - docs/sampling.md
      - docs/preprocessing.md
      - docs/flax.md
      - docs/sharding.md
      - docs/models.md
      - docs/porting.md
  - Speed and platforms:
      - docs/performance.md
      - docs/native.md
      - docs/gpu.md
  - API reference:
      - docs/api/index.md
      - docs/api/nnx.md
      - docs/api/keras.md
      - docs/api/torch.md
      - docs/api/onnx.md
      - docs/api/pillow.md
      - docs/api/paddle_lite.md
      - docs/api/mnn.md
      - docs/api/layout.md
  - Changelog: CHANGELOG.md
  - Contributing: WORKSPACE-notes.md

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false
  features: [content.code.copy, navigation.sections, toc.follow]
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
