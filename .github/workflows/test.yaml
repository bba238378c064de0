name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [test, e2e]
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11", cache: pip}
      - uses: actions/cache@v4
        with: {path: ~/.cache/huggingface, key: models-1}
      # The runner already has Docker, kind, kubectl, Helm and Chromium.
      - if: matrix.target == 'e2e'
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends prometheus
      - run: make ${{ matrix.target }}
