name: CI
on: [push, pull_request]
permissions:
  contents: read
env:
  ORT_DISABLE_TELEMETRY: "1"

jobs:
  everything:
    runs-on: ubuntu-latest
    env:
      # torch's CPU build, which spares gigabytes of CUDA libraries.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run

  runtime:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -c constraints.txt -e ".[cpu]" pytest
      - run: pytest -q tests/runtime tests/cli tests/imaging tests/interop tests/weights tests/onnxgraph
