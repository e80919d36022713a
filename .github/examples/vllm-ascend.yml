# For .github/workflows/ in vllm-ascend: judges each pull request against its base, on a virtual NPU.
# Fill in OWNER and COMMIT, and create the label memory-accepted. It has not run on GitHub.
name: Memory gate

# No `paths`: a required check that is filtered out never reports, and `compare` leaves out the
# tests that a change cannot reach.
on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]
    branches: [main]
  push: # measures the base of the pull requests to come
    branches: [main]

# Pull requests from forks run here, so there is no secret and nothing to write with.
permissions:
  contents: read

# Any other label starts a run too. That one must cancel nothing, and its skipped job must have
# another name, because a skipped check counts as passed.
concurrency:
  group: >-
    memory-gate-${{ (!github.event.label || github.event.label.name == 'memory-accepted')
    && github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  virtual-npu:
    if: ${{ !github.event.label || github.event.label.name == 'memory-accepted' }}
    name: >-
      ${{ (!github.event.label || github.event.label.name == 'memory-accepted')
      && 'memory' || 'memory (not run)' }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      VLLM_USE_MODELSCOPE: "True"
      VLLM_WORKER_MULTIPROC_METHOD: spawn
    steps:
      - name: Make room for an environment of 8 GB
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - uses: OWNER/pytest-memprofile/.github/actions/memprofile@COMMIT
        with:
          device: virtual:910b3
          against: base
          packages: pytest-asyncio pytest-mock sentence-transformers av soundfile
          tests: >-
            tests/e2e/pull_request/one_card/test_multi_instance.py
            --memprofile-dry-run --memprofile-memory-only
          report-only: >-
            ${{ github.event_name == 'push'
            || contains(github.event.pull_request.labels.*.name, 'memory-accepted') }}
