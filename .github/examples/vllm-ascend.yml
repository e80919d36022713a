# For vllm-ascend's .github/workflows/. It has not yet run on that project's runners.
# Set the first two values under `env`, and add the package mirrors that the runners need, as in
# _selected_tests.yaml. The jobs start in report-only mode: record baselines from their
# artifacts with `memprofile merge --update-baselines`, then set REPORT_ONLY to false.
name: Memory gate

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled]
    paths: ["vllm_ascend/**", "csrc/**", "tests/e2e/**", "baselines/**", ".github/vllm-*.commit"]

# Pull requests from forks run here, so there is no secret and nothing to write with.
permissions:
  contents: read

concurrency:
  group: memory-gate-${{ github.ref }}
  cancel-in-progress: true

env:
  MEMPROFILE_REPOSITORY: OWNER/pytest-memprofile # wherever you keep it
  MEMPROFILE_REF: main # better, a commit that you have reviewed
  REPORT_ONLY: true
  TESTS: tests/e2e/pull_request/one_card/test_multi_instance.py
  SOC_VERSION: ascend910b1
  UV_SYSTEM_PYTHON: 1
  VLLM_USE_MODELSCOPE: "True"
  VLLM_WORKER_MULTIPROC_METHOD: spawn

defaults:
  run:
    shell: bash -el {0} # a login shell has CANN's environment

jobs:
  virtual-npu:
    runs-on: linux-amd64-cpu-8-hk
    container: quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.12
    timeout-minutes: 60
    steps:
      - &tools
        name: Install tools
        run: |
          apt-get update
          apt-get install -y git g++ cmake libnuma-dev
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          pip install uv
      - &checkout
        uses: actions/checkout@v7
        with:
          submodules: recursive
          persist-credentials: false
      - &checkout-plugin
        uses: actions/checkout@v7
        with:
          repository: ${{ env.MEMPROFILE_REPOSITORY }}
          ref: ${{ env.MEMPROFILE_REF }}
          path: .memprofile
          persist-credentials: false
      - &vllm
        name: Install the vLLM release that this branch is verified with
        run: |
          tag="$(tr -d '[:space:]' < .github/vllm-release-tag.commit)"
          git clone --depth 1 --branch "$tag" https://github.com/vllm-project/vllm "$RUNNER_TEMP/vllm"
          VLLM_TARGET_DEVICE=empty uv pip install "$RUNNER_TEMP/vllm"
          pip uninstall -y triton
      - name: Install vllm-ascend without its kernels
        run: |
          uv pip install -r requirements-dev.txt
          COMPILE_CUSTOM_KERNELS=0 uv pip install -e .
          # These need an NPU. The virtual NPU stands in for torch-npu.
          pip uninstall -y torch-npu triton-ascend triton
      - uses: ./.memprofile/.github/actions/memprofile
        with:
          device: virtual:910b3
          tests: ${{ env.TESTS }} --memprofile-dry-run
          report-only: ${{ env.REPORT_ONLY }}
          artifact: memprofile-virtual-npu

  npu:
    # As for the project's other NPU jobs, a maintainer's label lets a pull request onto a card.
    if: >-
      contains(github.event.pull_request.labels.*.name, 'ready-precise') ||
      contains(github.event.pull_request.labels.*.name, 'ready-all')
    runs-on: linux-aarch64-a2b3-1
    container: quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.12
    timeout-minutes: 120
    steps:
      - *tools
      - *checkout
      - *checkout-plugin
      - *vllm
      - name: Install vllm-ascend
        run: |
          uv pip install -r requirements-dev.txt
          uv pip install --force-reinstall --no-deps triton-ascend==3.2.2
          uv pip install -e . --no-build-isolation
      - name: Pass CANN's environment on, since an action's shell is not a login shell
        run: |
          . /usr/local/Ascend/ascend-toolkit/set_env.sh
          env | grep -E '^(ASCEND_|ATB_|TOOLCHAIN_HOME=|LD_LIBRARY_PATH=|PYTHONPATH=|PATH=)' >> "$GITHUB_ENV"
      - uses: ./.memprofile/.github/actions/memprofile
        with:
          device: npu
          tests: ${{ env.TESTS }}
          report-only: ${{ env.REPORT_ONLY }}
          artifact: memprofile-npu
