name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.12
      # Three CUDA builds of torch do not fit beside the runner's Android SDK.
      - run: sudo rm -rf /usr/local/lib/android
      - run: .ci/run
