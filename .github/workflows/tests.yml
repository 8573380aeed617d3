name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  embedded:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        julia: ["1.10", "1.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: julia-actions/setup-julia@v2
        with:
          version: ${{ matrix.julia }}
      - run: bash .ci/run

  sciml:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      PYCCNN_REQUIRE_SCIML: "1" # a missing stack fails the tests instead of skipping them
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: julia-actions/setup-julia@v2
        with:
          version: "1.12"
      - uses: julia-actions/cache@v2
      - run: pip install --editable '.[test]' torch
      - name: Install the stack from Julia's registry
        run: pyccnn setup --sciml
      - run: pyccnn doctor
      - run: pytest -m sciml
