#!/bin/sh
# Fuzzes each of our parsers for SECONDS (default 60). Needs cargo-fuzz and a nightly toolchain.
set -eu
cd "$(dirname "$0")/../fuzz"
for target in targets/*.rs; do
    cargo +nightly fuzz run --fuzz-dir . --sanitizer none --debug-assertions "$(basename "$target" .rs)" -- \
        -dict=words.dict -max_total_time="${1:-60}" -max_len=4096 -rss_limit_mb=512 -timeout=2
done
