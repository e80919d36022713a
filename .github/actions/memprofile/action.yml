name: Memory gate
description: Run pytest under pytest-memprofile, write the job summary and upload the reports.

inputs:
  device:
    description: The device, such as npu, cuda, virtual:4GiB or virtual:910b3.
    required: true
  tests:
    description: Arguments for pytest. Quotes group words; nothing is expanded.
    default: ""
  report-only:
    description: Set to true to measure and report, and let no memory check fail the job.
    default: "false"
  working-directory:
    description: pytest's root, as a path from the repository's.
    default: "."
  python:
    description: The interpreter whose environment has torch and the code under test.
    default: python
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
    - name: Install pytest-memprofile
      if: inputs.install == 'true'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ inputs.python }}
      run: |
        # The same revision as this action. Environments made by uv have no pip.
        project="$(cd "$GITHUB_ACTION_PATH/../../.." && pwd)"
        if "$PYTHON" -m pip --version >/dev/null 2>&1; then
          "$PYTHON" -m pip install "$project"
        else
          uv pip install --python "$(command -v "$PYTHON")" "$project"
        fi

    - name: Run the gate
      id: gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ inputs.python }}
        DEVICE: ${{ inputs.device }}
        TESTS: ${{ inputs.tests }}
        REPORT_ONLY: ${{ inputs.report-only }}
      run: |
        # The runner does not enforce a required input.
        if [ -z "$DEVICE" ]; then
          echo "::error title=memprofile::name a device, such as npu, cuda or virtual:4GiB"
          exit 2
        fi
        options=(--memprofile "--memprofile-device=$DEVICE")
        case "$REPORT_ONLY" in
          true) options+=(--memprofile-report-only) ;;
          false) ;;
          *) echo "::error title=memprofile::report-only must be true or false"; exit 2 ;;
        esac
        reports="$(mktemp -d "$RUNNER_TEMP/memprofile.XXXXXX")"
        echo "reports=$reports" >> "$GITHUB_OUTPUT"
        "$PYTHON" -c '
        import os, shlex, sys
        tests = shlex.split(os.environ["TESTS"])
        os.execv(sys.executable, [sys.executable, "-m", "pytest", *sys.argv[1:], *tests])
        ' "${options[@]}" "--memprofile-json=$reports/report.json"

    - name: Write the summary and the annotations
      if: ${{ !cancelled() && steps.gate.outputs.reports }}
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ inputs.python }}
        REPORTS: ${{ steps.gate.outputs.reports }}
        ROOT: ${{ inputs.working-directory }}
      run: |
        if [ ! -f "$REPORTS/report.json" ]; then
          echo "## ❌ pytest ended without a memory report; see the log" >> "$GITHUB_STEP_SUMMARY"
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
