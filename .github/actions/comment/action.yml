name: Memory comment
description: In a workflow_run job, keep one comment on the pull request up to date with the gate's report.

inputs:
  artifact:
    description: The name that the gate uploaded its reports under. Each name has its own comment.
    default: memprofile

# This job can write, and a fork chooses every byte of the artifact. So only report.json is read,
# as data, and the pull request is found from what GitHub says of the run.
runs:
  using: composite
  steps:
    - name: Find the pull request
      id: pull
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
      run: |
        of_run() { jq -r ".workflow_run.$1" "$GITHUB_EVENT_PATH"; }
        if [ "$GITHUB_EVENT_NAME" != workflow_run ]; then
          echo "::error title=memprofile::the comment needs a workflow of its own, on workflow_run"
          exit 2
        fi
        if [[ ! "$(of_run event) $(of_run conclusion)" =~ ^pull_request\ (success|failure)$ ]]; then
          echo "No comment: the run has no verdict on a pull request."
          exit 0
        fi
        # The event's own list of pull requests is empty for a fork.
        number="$(
          gh api --method GET "repos/$GITHUB_REPOSITORY/pulls" -f state=open \
            -f "head=$(of_run head_repository.owner.login):$(of_run head_branch)" |
            jq --arg sha "$(of_run head_sha)" --argjson repository "$(of_run head_repository.id)" '
              map(select(.head.sha == $sha and .head.repo.id == $repository))
              | select(length == 1)[0].number'
        )"
        [ -n "$number" ] || echo "No comment: no single open pull request is at the run's commit."
        echo "number=$number" >> "$GITHUB_OUTPUT"

    - name: Install pytest-memprofile
      if: steps.pull.outputs.number
      shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/memprofile-venv"
        "$RUNNER_TEMP/memprofile-venv/bin/pip" install --quiet "$GITHUB_ACTION_PATH/../../.."

    - name: Download the report
      if: steps.pull.outputs.number
      continue-on-error: true # a run with no report must still replace an earlier verdict
      uses: actions/download-artifact@v8
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/memprofile-artifacts/${{ inputs.artifact }}
        run-id: ${{ github.event.workflow_run.id }}
        github-token: ${{ github.token }}

    - name: Post or edit the comment
      if: steps.pull.outputs.number
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        ARTIFACT: ${{ inputs.artifact }}
        NUMBER: ${{ steps.pull.outputs.number }}
      run: |
        of_run() { jq -r ".workflow_run.$1" "$GITHUB_EVENT_PATH"; }
        issues="repos/$GITHUB_REPOSITORY/issues"
        mark="<!-- memprofile $ARTIFACT: run "
        run="$(of_run id)" attempt="$(of_run run_attempt)"

        # Anyone can write the mark, so the author counts too.
        ours="$(
          gh api --paginate "$issues/$NUMBER/comments" | jq -s --arg mark "$mark" '
            add | map(select(.user.login == "github-actions[bot]" and (.body | startswith($mark))))[0]'
        )"
        newer="$(
          jq --arg mark "$mark" --argjson this "[$run, $attempt]" '
            [.body // "" | ltrimstr($mark) | scan("^([0-9]+) attempt ([0-9]+)")[] | tonumber] > $this
          ' <<< "$ours"
        )"
        if [ "$newer" = true ]; then
          echo "No comment: it already shows a newer run."
          exit 0
        fi

        report="$(
          "$RUNNER_TEMP/memprofile-venv/bin/memprofile" report --markdown - \
            "$RUNNER_TEMP/memprofile-artifacts/$ARTIFACT/report.json"
        )" || report="## ❌ The gate left no readable memory report"
        cat > "$RUNNER_TEMP/memprofile-comment.md" << END
        $mark$run attempt $attempt -->
        $report

        From [the run]($(of_run html_url)) on $(of_run head_sha), which ended in $(of_run conclusion).
        END
        if [ "$ours" = null ]; then
          target=(--method POST "$issues/$NUMBER/comments")
        else
          target=(--method PATCH "$issues/comments/$(jq .id <<< "$ours")")
        fi
        gh api --silent "${target[@]}" -F "body=@$RUNNER_TEMP/memprofile-comment.md"
