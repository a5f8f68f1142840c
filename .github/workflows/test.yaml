name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # Set this repository variable to torch's index of CPU builds, or the runner's disk may fill.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX_URL }}
    steps:
      - uses: actions/checkout@v4
        with:
          # Some tests run the last release.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # The full-disk tests mount a tmpfs in a user namespace.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
      - if: github.event_name == 'schedule'
        run: make slow-test
