name: ci

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # Debian has the clang that the AMD targets need
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: bash .ci/run

  other-torch:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        torch: [2.11.0, 2.14.1]
    steps:
      - uses: actions/checkout@v4
      - run: ci/test.sh
        env:
          TORCH_VERSION: ${{ matrix.torch }}

  gpu:
    # Code from a fork must not run on self-hosted machines.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, "${{ matrix.target }}"]
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [sm_90, gfx942, gfx950]
    steps:
      - uses: actions/checkout@v4
      - run: ci/gpu.sh ${{ matrix.target }}
