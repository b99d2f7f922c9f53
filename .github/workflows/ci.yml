name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # The environment takes about 7 GB, and pip's copy of it would fill the runner's disk.
          PIP_NO_CACHE_DIR: "1"
          QUANT_CORE_CHROMIUM: google-chrome
