site_name: npm_toolkit
site_description: >-
  Differentially private PCA, recommenders, clustering and graph embeddings: noisy steps for wide tables,
  large graphs, ratings and clusters, and iteration on one release for narrow tables and clicks
site_dir: build/site
# Links name files, so the site can be read from a folder without a server.
use_directory_urls: false

theme:
  name: readthedocs
  # It would be loaded from a CDN. Pygments colours the code at build time instead.
  highlightjs: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              # Types are in the annotations, and one entry may describe several parameters.
              warn_missing_types: false
            extensions: [scripts/docs_groups.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Jobs:
      - tables.md
      - covariance.md
      - svd.md
      - recommenders.md
      - completion.md
      - private-clustering.md
      - clustering.md
      - graphs.md
  - Making a release:
      - planning.md
      - ledger.md
      - trust.md
      - scale.md
  - Privacy:
      - privacy.md
      - noise.md
      - audit.md
  - Reference:
      - reference.md
      - reference-modules.md
      - cli.md
      - files.md
      - model-files.md
  - Background:
      - benchmarks.md
      - architecture.md
      - bibliography.md
