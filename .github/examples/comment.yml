# Keeps one comment on each pull request up to date. Fill in OWNER and COMMIT. It takes effect once
# it is on the default branch. It can write, so never check out or run a pull request's code here.
name: Memory comment

on:
  workflow_run:
    workflows: [Memory gate] # the `name` of the workflow that runs the gate
    types: [completed]

permissions:
  contents: read

# One writer at a time for each branch. GitHub keeps only the last that waits, so a run with
# nothing to say gets a group of its own.
concurrency:
  group: >-
    memory-comment-${{ github.event.workflow_run.head_repository.id }}-${{
    contains(fromJSON('["success", "failure"]'), github.event.workflow_run.conclusion)
    && github.event.workflow_run.head_branch || github.run_id }}

jobs:
  comment:
    if: github.event.workflow_run.event == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: read
      pull-requests: write
    steps:
      - uses: OWNER/pytest-memprofile/.github/actions/comment@COMMIT
