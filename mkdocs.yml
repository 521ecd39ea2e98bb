site_name: nearops
site_dir: build/manual
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: { show_source: false, show_root_heading: true, heading_level: 2 }
nav:
  - index.md
  - local-attention.md
  - natten.md
  - local-relation.md
  - psa.md
  - points.md
  - rnn.md
  - mixed-precision.md
  - shipping.md
  - migrating.md
  - limits.md
  - benchmarks.md
  - architecture.md
  - kernels.md
  - api.md
