name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal --component clippy,rustfmt
      # PyTorch and the build folders need more than the runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
        env:
          RUSTUP_TOOLCHAIN: stable

  pip-from-source:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: pipx install 'maturin==1.*'
      - run: .ci/packages cargo
      - run: .ci/packages pip
      - run: .ci/wheel build --release
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: target/wheel/*.whl

  cudarc-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build against the bindings that a program may choose
        run: |
          for version in 12080 13000 13040; do
            CUDARC_CUDA_VERSION=$version cargo check --locked -p vramsim-gpu --no-default-features
          done
