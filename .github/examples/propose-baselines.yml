# Run this on a branch to get a pull request, against that branch, that records its figures.
# The job that runs the tests cannot write, and the job that can write runs no test.
# Fill in OWNER and COMMIT, and the step that installs your project.
name: Propose baselines

on:
  workflow_dispatch:
    inputs:
      tests:
        description: Arguments for pytest
        default: tests
      device:
        description: The device to record them for
        default: virtual:4GiB

permissions:
  contents: read

jobs:
  measure:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - name: Install your project, with torch
        run: python -m pip install .
      - uses: OWNER/pytest-memprofile/.github/actions/memprofile@COMMIT
        with:
          device: ${{ inputs.device }}
          tests: ${{ inputs.tests }}
          against: baselines
          report-only: true

  propose:
    needs: measure
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: python -m pip install git+https://github.com/OWNER/pytest-memprofile@COMMIT
      - uses: actions/download-artifact@v8
        with:
          name: memprofile
          path: ${{ runner.temp }}/reports
      - name: Record the figures
        shell: bash
        run: memprofile merge "$RUNNER_TEMP/reports" --update-baselines | tee "$RUNNER_TEMP/changes"
      - name: Open a pull request
        shell: bash
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          if [ -z "$(git status --porcelain -- baselines)" ]; then
            echo "The baselines are up to date." >> "$GITHUB_STEP_SUMMARY"
            exit 0
          fi
          branch="baselines/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT"
          git switch --create "$branch"
          git add -- baselines
          git -c user.name="github-actions[bot]" \
            -c user.email="github-actions[bot]@users.noreply.github.com" \
            commit --message "Update the memory baselines"
          gh auth setup-git
          git push origin "$branch"
          # Indented, so that Markdown shows names as text, and cut to what a description holds.
          head -n 100 "$RUNNER_TEMP/changes" | cut -c -600 | sed 's/^/    /' > "$RUNNER_TEMP/body"
          gh pr create --base "$GITHUB_REF_NAME" --head "$branch" \
            --title "Update the memory baselines" --body-file "$RUNNER_TEMP/body"
