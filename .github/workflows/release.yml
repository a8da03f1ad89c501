name: Release

on:
  push:
    tags: ["v*"]
  # Started by hand, it builds and tests the wheels and publishes nothing.
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    # Each wheel is built on its own architecture, so that it can be tested there.
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install stable --profile minimal
      # PyTorch and the build folders need more than the runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/release ${TAG:+"$TAG"}
        env:
          RUSTUP_TOOLCHAIN: stable
          TAG: ${{ github.event_name == 'push' && github.ref_name || '' }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: target/wheel/*.whl
          if-no-files-found: error

  publish:
    if: github.event_name == 'push'
    needs: wheel
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: wheels
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" wheels/*.whl --verify-tag --generate-notes
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
