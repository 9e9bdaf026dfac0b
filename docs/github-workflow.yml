# Gates pull requests with quantscope. Copy this file to .github/workflows/quantscope.yml
# in your repository, and edit the four values under `env`.
name: quantscope

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]

permissions:
  contents: read

env:
  # quantscope is not on PyPI. Give a git URL with a commit, or the path of a wheel or a clone.
  QUANTSCOPE: git+https://github.com/OWNER/quantscope@COMMIT
  # What to measure. Paths are relative to your repository, and must not contain spaces.
  EXPERIMENT: >-
    +experiment=quantize model=custom model.path=float.onnx
    data=custom data.path=x.npz data.label=y
  # What the pull request's quantized model must meet.
  LIMITS: limits.max_accuracy_drop=0.01 limits.max_size_mb=50
  # Shared runners are too noisy to gate on speed. On a quiet runner, remove these two options.
  DIFF_OPTIONS: --speedup-tolerance inf --time-tolerance inf

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - name: Check out the pull request
        uses: actions/checkout@v5
        with:
          lfs: true
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install
        id: install
        # Add the packages that your model needs. Installing torch's CPU build first saves gigabytes.
        run: pip install "$QUANTSCOPE"

      - name: Check the pull request against the limits
        run: |
          # shellcheck disable=SC2086
          quantscope $EXPERIMENT $LIMITS name=new threads=1 \
            output_root="$RUNNER_TEMP/reports" junit="$RUNNER_TEMP/reports/junit.xml"

      # The base branch is measured on the same runner, so there is no stored report to go stale.
      - name: Check out the base branch
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          lfs: true
          persist-credentials: false

      # The label `quantscope-accept` accepts a regression, new data, or a base branch that
      # cannot be measured yet. The limits above still apply.
      - name: Measure the base branch
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        continue-on-error: ${{ contains(github.event.pull_request.labels.*.name, 'quantscope-accept') }}
        run: |
          # shellcheck disable=SC2086
          quantscope $EXPERIMENT name=base threads=1 output_root="$RUNNER_TEMP/reports"

      - name: Compare with the base branch
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        continue-on-error: ${{ contains(github.event.pull_request.labels.*.name, 'quantscope-accept') }}
        run: |
          cd "$RUNNER_TEMP/reports"
          # shellcheck disable=SC2086
          quantscope report diff base/v0001 new/v0001 --markdown $DIFF_OPTIONS \
            | tee -a "$GITHUB_STEP_SUMMARY"

      - name: Show the report
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: cat "$RUNNER_TEMP/reports/new/v0001/report.md" >> "$GITHUB_STEP_SUMMARY"

      - name: Upload the reports, the quantized model and junit.xml
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        uses: actions/upload-artifact@v6
        with:
          name: quantscope
          path: ${{ runner.temp }}/reports
          retention-days: 14
