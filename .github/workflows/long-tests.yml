name: Long tests

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: make ${{ matrix.target }}
    # A fork runs these only when its owner asks.
    if: github.event_name == 'workflow_dispatch' || !github.event.repository.fork
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        target:
          [test-slow, test-ascend, test-ascend-newest, test-newest, test-releases, test-install]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: make "$TARGET"
        env:
          TARGET: ${{ matrix.target }}
