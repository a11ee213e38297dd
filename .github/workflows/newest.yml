# JAX's extension interfaces move between releases, and a release comes with no commit of ours.
name: Newest JAX

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # Together, these jobs run every slow test.
        turn: [0, 1, 2, 3, 4, 5, 6, 7]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The newest JAX may not support an older Python.
          python-version: "3.x"
      - if: matrix.turn == 0
        run: make test test-heavy test-optimised test-in-place test-gpu-plans test-gpu-build
      - run: make test-slow ARGS="--one-in 8 --turn ${{ matrix.turn }}"
      - name: Random programs, new ones each week
        run: |
          first=$((GITHUB_RUN_NUMBER * 320 + ${{ matrix.turn }} * 40))
          make fuzz SEEDS=$first:$((first + 40))
