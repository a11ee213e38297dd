name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # Python 3.11 gets JAX 0.10.2, the oldest supported; 3.13 gets the newest.
        python: ["3.11", "3.13"]
        # Each of these takes under half an hour on two cores.
        targets:
          - test test-heavy
          - test-optimised test-in-place test-gpu-plans test-gpu-build
          - test-slow ARGS="--one-in 24 --turn $GITHUB_RUN_NUMBER"
        include:
          - python: "3.13"
            targets: lint docs test-package test-next-jax
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.targets }}
