name: Newest ComfyUI

on:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.host }}
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        host: [master, last tag]
    env:
      # The environment takes about 7 GB, and pip's copy of it would fill the runner's disk.
      PIP_NO_CACHE_DIR: "1"
      QUANT_CORE_CHROMIUM: google-chrome
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Fetch ComfyUI
        env:
          HOST: ${{ matrix.host }}
          SOURCE: https://github.com/Comfy-Org/ComfyUI.git
        run: |
          ref=master
          if [ "$HOST" != master ]; then
            ref=$(git ls-remote --tags --refs "$SOURCE" | grep -oE 'v[0-9]+\.[0-9]+\.[0-9]+$' | sort -V | tail -n 1)
          fi
          git clone --depth 1 --branch "$ref" "$SOURCE" "$RUNNER_TEMP/ComfyUI"
          echo "COMFYUI_ROOT=$RUNNER_TEMP/ComfyUI" >> "$GITHUB_ENV"
          echo "ComfyUI $ref, $(git -C "$RUNNER_TEMP/ComfyUI" rev-parse --short HEAD)" >> "$GITHUB_STEP_SUMMARY"
      - run: python scripts/dev.py test --numprocesses 2 --dist worksteal
      - name: Every family, method and pretend card
        if: ${{ !cancelled() }}
        run: python scripts/dev.py test --numprocesses 2 --dist worksteal -m slow tests/nodes tests/scripts/test_card.py

  drift:
    name: comfy-kitchen and the interface
    runs-on: ubuntu-latest
    timeout-minutes: 40
    env:
      PIP_NO_CACHE_DIR: "1"
      QUANT_CORE_CHROMIUM: google-chrome
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python scripts/dev.py drift
