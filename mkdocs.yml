site_name: Viceroy
site_dir: build/site
use_directory_urls: false
hooks: [scripts/site_hooks.py]
theme:
  name: material
  font: false  # Its fonts would come from the network.
  features: [navigation.sections, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - install.md
  - tutorial.md
  - concepts.md
  - Training:
      [training.md, models.md, data.md, fault-tolerance.md, snapshots.md, corruption.md, run-files.md, torchrun.md, frameworks.md, own-loop.md,
       torchtitan.md, reinforcement-learning.md]
  - Programming: [actors.md, jobs.md, rdma.md, tensors.md, gpus.md]
  - Clusters: [clusters.md, network.md, ssh.md, slurm.md, kubernetes.md, skypilot.md]
  - Operating: [dashboard.md, debugging.md, troubleshooting.md, security.md]
  - Moving: [monarch.md, torchft.md]
  - Figures: [benchmarks.md, case-study.md]
  - Inside: [architecture.md, runtime.md, memory.md, development.md, contributing.md]
  - reference.md
