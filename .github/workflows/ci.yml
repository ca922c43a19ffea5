name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      ONNXPRESS_CHROMIUM: google-chrome # preinstalled; Ubuntu's Chromium is a snap
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The default build of PyTorch brings gigabytes of CUDA. scripts/setup keeps the one that it finds in .venv.
      - name: Install PyTorch for the CPU
        run: |
          python -m pip install --quiet uv
          python -m venv .venv
          uv pip install --python .venv --torch-backend cpu --constraint constraints.txt torch
      - run: .ci/run
