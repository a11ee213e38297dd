site_name: treeloops
site_description: Differentiable loops that stop early, for JAX and Equinox.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

extra_css: [tables.css]

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.snippets: { check_paths: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

validation:
  anchors: warn
  omitted_files: warn

nav:
  - Overview: index.md
  - tutorial.md
  - Loops:
      - loops.md
      - recurrent.md
      - rewriting.md
      - buffers.md
      - in-place.md
      - windows.md
  - Solvers:
      - choosing.md
      - solver.md
      - least-squares.md
      - roots.md
      - fixed-points.md
  - Memory and speed:
      - adjoints.md
      - batching.md
      - accelerators.md
      - extending.md
  - With other tools:
      - migration.md
      - diffrax.md
      - flax.md
      - types.md
      - stored-data.md
  - Reference:
      - examples.md
      - api.md
      - glossary.md
      - limits.md
      - performance.md
      - internals.md
