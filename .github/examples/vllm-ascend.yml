# For .github/workflows/ in vllm-ascend. It has not run on that project's runners.
# Set the first two values under `env` and the variable CANN_IMAGE, and add the package mirrors that the
# runners need, as in _selected_tests.yaml. The jobs start in report-only mode: record baselines
# from their artifacts with `memprofile merge --update-baselines`, then set REPORT_ONLY to false.
name: Memory gate

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled]
    branches: [main]
    paths: ["vllm_ascend/**", "csrc/**", "tests/e2e/**", "baselines/**"]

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
  RELEASE: 0.35.0rc1 # of vllm-ascend, whose compiled extension the CPU job borrows
  VLLM_RELEASE: 0.35.0
  UV_SYSTEM_PYTHON: 1
  VLLM_USE_MODELSCOPE: "True"
  VLLM_WORKER_MULTIPROC_METHOD: spawn

jobs:
  virtual-npu:
    runs-on: linux-amd64-cpu-8-hk
    container: python:3.12-bookworm # has g++ and git; the virtual NPU needs no CANN
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - &checkout-plugin
        uses: actions/checkout@v7
        with:
          repository: ${{ env.MEMPROFILE_REPOSITORY }}
          ref: ${{ env.MEMPROFILE_REF }}
          path: .memprofile
          persist-credentials: false
      - name: Install vllm-ascend, with no build
        run: |
          pip install uv
          .memprofile/tests/ascend/install-newest "$RUNNER_TEMP/venv" \
            pytest-asyncio pytest-mock sentence-transformers av soundfile
          # The wheel gives entry points and dependencies. The pull request's own code runs.
          echo "PYTHONPATH=$PWD" >> "$GITHUB_ENV"
      - uses: ./.memprofile/.github/actions/memprofile
        with:
          device: virtual:910b3
          python: ${{ runner.temp }}/venv/bin/python
          install: false
          tests: ${{ env.TESTS }} --memprofile-dry-run --memprofile-memory-only
          report-only: ${{ env.REPORT_ONLY }}
          artifact: memprofile-virtual-npu

  npu:
    # As for the project's other NPU jobs, a maintainer's label lets a pull request onto a card.
    if: contains(github.event.pull_request.labels.*.name, 'ready')
    runs-on: linux-aarch64-a2b3-1
    container: ${{ vars.CANN_IMAGE }} # the one that the project's Dockerfile starts from
    timeout-minutes: 120
    defaults:
      run:
        shell: bash -el {0} # a login shell has CANN's environment
    steps:
      - name: Install tools
        run: |
          apt-get update
          apt-get install -y git g++ cmake libnuma-dev
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          pip install uv
      - uses: actions/checkout@v7
        with:
          submodules: recursive
          persist-credentials: false
      - *checkout-plugin
      - name: Install vLLM
        run: |
          git clone --depth 1 --branch "v$VLLM_RELEASE" https://github.com/vllm-project/vllm "$RUNNER_TEMP/vllm"
          VLLM_TARGET_DEVICE=empty uv pip install "$RUNNER_TEMP/vllm"
          pip uninstall -y triton
      - name: Install vllm-ascend
        run: |
          uv pip install -r requirements-dev.txt
          uv pip install --force-reinstall --no-deps "$(grep '^triton-ascend' requirements.txt)"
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
