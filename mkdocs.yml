# `make site` gathers the pages, and builds them into build/site.
site_name: pytest-memprofile
docs_dir: build/pages
site_dir: build/site
exclude_docs: |
  !/.github/
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Start:
      - Overview: README.md
      - docs/tutorial.md
  - Jobs:
      - docs/ci.md
      - docs/vllm-ascend.md
      - docs/rl-loops.md
      - docs/estimate.md
      - docs/hardware.md
      - docs/engines.md
  - Reference:
      - docs/devices.md
      - docs/commands.md
      - docs/troubleshooting.md
      - docs/reference.md
      - docs/checks.md
      - docs/baselines.md
      - docs/compare.md
      - docs/glossary.md
      - CHANGELOG.md
  - How it works:
      - docs/limits.md
      - docs/owners.md
      - docs/virtual-npu.md
      - docs/virtual-cuda.md
      - docs/meters.md
      - docs/patches.md
      - docs/architecture.md
  - Evidence:
      - docs/support.md
      - docs/findings.md
      - docs/mutation.md
      - docs/accuracy.md
      - docs/performance.md
