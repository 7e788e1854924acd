name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu # the runners have no GPU, and little disk

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: | # the last is the default
            3.14
            3.15
      - run: bash .ci/run

  oldest: # .ci/run has only the latest torch; this runs the tests on the oldest version of every dependency
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: (bash .ci/floors && echo triton==3.6.0) >"$RUNNER_TEMP/floors.txt"
      - run: UV_CONSTRAINT="$RUNNER_TEMP/floors.txt" bash .ci/venv pytest
