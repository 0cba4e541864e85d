name: Release

on:
  push:
    tags: ['v*']

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install the tools
        run: |
          sudo apt-get update
          sudo apt-get install -y gcc-aarch64-linux-gnu libc6-dev-arm64-cross rpm
          rustup toolchain install 1.95.0 --profile minimal --target aarch64-unknown-linux-gnu
          rustup default 1.95.0
          cargo install --locked cargo-deb
      - name: Check that the tag is the crate's version
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid | sed 's/.*[#@]//')"
      - name: Build
        run: contrib/release.sh
      - name: Clone and push through the binary
        run: tests/shell/local.sh "$PWD/target/x86_64-unknown-linux-gnu/release/git-throttle"
      - name: Make a draft of the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file CHANGELOG.md target/release-files/*
