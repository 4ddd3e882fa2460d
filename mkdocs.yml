site_name: ipmfilter
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_root_full_path: false, show_source: false}
not_in_nav: results/*
nav:
  - The idea: index.md
  - How to choose: choosing.md
  - Training loops: loops.md
  - Data, digits and devices: data.md
  - Streams and drift: streams.md
  - Uncertainty: uncertainty.md
  - Batch answers and status: solving.md
  - Sweeps: sweeps.md
  - Kernels and accelerators: kernels.md
  - Benchmarks: benchmarks.md
  - API: api.md
  - Contributing: contributing.md
