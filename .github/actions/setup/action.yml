name: Prepare a hosted runner
description: Give this project's own jobs Python, uv and room for torch and vLLM.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      with:
        python-version: "3.11"
    - name: Install uv
      shell: bash
      run: python -m pip install uv
    - name: Make room
      if: runner.environment == 'github-hosted'
      shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
