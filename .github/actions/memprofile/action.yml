name: Memory gate
description: Run pytest under pytest-memprofile, write the job summary and upload the reports.

inputs:
  device:
    description: The device, such as npu, cuda, virtual:4GiB or virtual:910b3.
    required: true
  tests:
    description: Arguments for pytest. Quotes group words; nothing is expanded.
    default: ""
  against:
    description: >-
      base, baselines or auto. auto compares a pull request with its base, unless the project
      stores baselines.
    default: auto
  report-only:
    description: Set to true to measure and report, and let no memory check fail the job.
    default: "false"
  working-directory:
    description: pytest's root, as a path from the repository's.
    default: "."
  python:
    description: >-
      The interpreter whose environment has torch and the code under test; by default, python.
      Leave it out to compare vllm-ascend on a virtual device, in environments built for its pins.
    default: ""
  packages:
    description: More packages for those built environments, with spaces between them.
    default: ""
  install:
    description: Set to false where that environment already has pytest-memprofile.
    default: "true"
  artifact:
    description: The name to upload the reports under, one for each job. Empty uploads nothing.
    default: memprofile

outputs:
  reports:
    description: The folder that holds report.json, report.html and report.md.
    value: ${{ steps.gate.outputs.reports }}

# Inputs reach the scripts through the environment, so that no shell reads them as code.
runs:
  using: composite
  steps:
    - name: Choose what to judge against
      id: plan
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        AGAINST: ${{ inputs.against }}
        DEVICE: ${{ inputs.device }}
        TESTS: ${{ inputs.tests }}
        REPORT_ONLY: ${{ inputs.report-only }}
        QUEUE_BASE: ${{ github.event.merge_group.base_sha }}
      run: |
        refuse() { echo "::error title=memprofile::$*"; exit 2; }
        stores_baselines() {
          [ -d baselines ] || grep -qsE 'memprofile[-_]baselines' - {.,}pytest.{ini,toml} \
            pyproject.toml tox.ini setup.cfg <<< "$TESTS $PYTEST_ADDOPTS"
        }
        # The runner does not enforce a required input.
        [ -n "$DEVICE" ] || refuse "name a device, such as npu, cuda or virtual:4GiB"
        [[ $REPORT_ONLY =~ ^(true|false)$ ]] || refuse "report-only must be true or false"
        [[ $AGAINST =~ ^(auto|base|baselines)$ ]] || refuse "against must be auto, base or baselines"

        proposed=false
        if [[ $GITHUB_EVENT_NAME =~ ^(pull_request|merge_group)$ ]]; then proposed=true; fi
        if [ "$AGAINST" = auto ] && $proposed && ! stores_baselines; then AGAINST=base; fi
        if [ "$AGAINST" != base ]; then
          echo "Judging against stored baselines."
          exit 0
        fi

        head="$(git rev-parse HEAD)" ||
          refuse "comparing needs a clone that git can read; or set against: baselines"
        # The parent of a pull request's own head would hide all but its last commit.
        if $proposed && [ "$head" != "$GITHUB_SHA" ]; then
          refuse "comparing needs the merge commit: check out with no ref, or set against: baselines"
        fi
        # In a shallow clone, only the raw commit names its parents.
        base="${QUEUE_BASE:-$(git cat-file commit HEAD | sed -n '2s/^parent //p')}"
        [ -n "$base" ] || refuse "this commit has no parent to compare with"
        git cat-file -e "$base" || git fetch --quiet --no-tags --depth=2 origin "$head" "$base" ||
          refuse "could not fetch the base, $base; check out with fetch-depth: 0"
        echo "Judging against the base, $base."

        cache="${MEMPROFILE_CACHE_DIR:-$HOME/.cache/pytest-memprofile}"
        (umask 077 && mkdir -p "$cache/runs")
        job="memprofile-$(git hash-object --stdin <<< "$GITHUB_JOB $PWD $DEVICE $TESTS")"
        # Saved under the commit that the next job will have as its base.
        if $proposed; then next="$base"; else next="$head"; fi
        cat >> "$GITHUB_OUTPUT" << END
        base=$base
        runs=$cache/runs
        restore-key=$job-$base
        save-key=$job-$next-$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT
        END

    - name: Install pytest-memprofile
      if: inputs.install == 'true'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ inputs.python || 'python' }}
      run: |
        # The same revision as this action. Environments made by uv have no pip.
        project="$(cd "$GITHUB_ACTION_PATH/../../.." && pwd)"
        if "$PYTHON" -m pip --version >/dev/null 2>&1; then
          "$PYTHON" -m pip install "$project"
        else
          uv pip install --python "$(command -v "$PYTHON")" "$project"
        fi

    # No restore-keys: a pull request's own older entry would win over its base's.
    - name: Restore the base's run
      if: steps.plan.outputs.base
      uses: actions/cache/restore@v6
      with:
        path: ${{ steps.plan.outputs.runs }}
        key: ${{ steps.plan.outputs.restore-key }}

    - name: Run the gate
      id: gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env: # any other name would become part of a cached run's key
        MEMPROFILE_ACTION_BASE: ${{ steps.plan.outputs.base }}
        MEMPROFILE_ACTION_DEVICE: ${{ inputs.device }}
        MEMPROFILE_ACTION_PACKAGES: ${{ inputs.packages }}
        MEMPROFILE_ACTION_PYTHON: ${{ inputs.python }}
        MEMPROFILE_ACTION_REPORT_ONLY: ${{ inputs.report-only }}
        MEMPROFILE_ACTION_TESTS: ${{ inputs.tests }}
      run: |
        reports="$(mktemp -d "$RUNNER_TEMP/memprofile.XXXXXX")"
        echo "reports=$reports" >> "$GITHUB_OUTPUT"
        exec "${MEMPROFILE_ACTION_PYTHON:-python}" "$GITHUB_ACTION_PATH/gate.py" "$reports/report.json"

    - name: Write the summary and the annotations
      if: ${{ !cancelled() && steps.gate.outputs.reports }}
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ inputs.python || 'python' }}
        REPORTS: ${{ steps.gate.outputs.reports }}
        ROOT: ${{ inputs.working-directory }}
      run: |
        if [ ! -f "$REPORTS/report.json" ]; then
          echo "## ❌ The gate ended without a memory report; see the log" >> "$GITHUB_STEP_SUMMARY"
          exit 1
        fi
        "$PYTHON" -m pytest_memprofile._cli report "$REPORTS/report.json" --quiet \
          --html "$REPORTS/report.html" --markdown "$REPORTS/report.md" \
          --annotations "--root-prefix=$ROOT"
        cat "$REPORTS/report.md" >> "$GITHUB_STEP_SUMMARY"

    - name: Upload the reports
      if: ${{ !cancelled() && steps.gate.outputs.reports && inputs.artifact }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.gate.outputs.reports }}

    - name: Drop old runs, which each entry would otherwise hand to the next
      if: ${{ !cancelled() && steps.plan.outputs.base }}
      shell: bash
      env:
        RUNS: ${{ steps.plan.outputs.runs }}
      run: find "$RUNS" -type f -mtime +7 -delete

    - name: Save the runs
      if: ${{ !cancelled() && steps.plan.outputs.base }}
      uses: actions/cache/save@v6
      with:
        path: ${{ steps.plan.outputs.runs }}
        key: ${{ steps.plan.outputs.save-key }}
