# For .github/workflows/ in vllm-ascend: holds a real card to stored baselines. It has not run there.
# Fill in OWNER and COMMIT, set the variable CANN_IMAGE, and add the package mirrors that the runners
# need, as in _selected_tests.yaml. It starts in report-only mode: record baselines from its artifact
# with `memprofile merge --update-baselines`, then take `report-only` off.
name: Memory gate on an NPU

# As in pr_test.yaml, a push takes no card. The label ready-precise does, and so does ci-run, which
# the comment `/ci run` adds, on a pull request that has the first.
on:
  pull_request:
    types: [labeled]
    branches: [main]

# Pull requests from forks run here, so there is no secret and nothing to write with.
permissions:
  contents: read

# Any other label starts a run too. That one must cancel nothing, and its skipped job must have
# another name, because a skipped check counts as passed.
concurrency:
  group: >-
    memory-npu-${{ contains(github.event.pull_request.labels.*.name, 'ready-precise')
    && contains(fromJSON('["ready-precise", "ci-run"]'), github.event.label.name)
    && github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  npu:
    if: >-
      contains(github.event.pull_request.labels.*.name, 'ready-precise')
      && contains(fromJSON('["ready-precise", "ci-run"]'), github.event.label.name)
    name: >-
      ${{ contains(github.event.pull_request.labels.*.name, 'ready-precise')
      && contains(fromJSON('["ready-precise", "ci-run"]'), github.event.label.name)
      && 'memory-npu' || 'memory-npu (not run)' }}
    runs-on: linux-aarch64-a2b3-1
    container: ${{ vars.CANN_IMAGE }} # the one that the project's Dockerfile starts from
    timeout-minutes: 120
    env:
      UV_SYSTEM_PYTHON: 1
      VLLM_USE_MODELSCOPE: "True"
      VLLM_WORKER_MULTIPROC_METHOD: spawn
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
      - name: Install the vLLM that the checkout pins
        run: |
          git clone --filter=blob:none https://github.com/vllm-project/vllm "$RUNNER_TEMP/vllm"
          git -C "$RUNNER_TEMP/vllm" checkout "$(cat .github/vllm-main-verified.commit)"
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
      # By repository: these runners cannot load an action from the container's workspace.
      - uses: OWNER/pytest-memprofile/.github/actions/memprofile@COMMIT
        with:
          device: npu
          against: baselines
          tests: tests/e2e/pull_request/one_card/test_multi_instance.py
          report-only: true
          artifact: memprofile-npu
