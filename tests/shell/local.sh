#!/bin/sh
# Concurrent real clones and pushes over file://, with the shim folder first on PATH.
# shellcheck source=tests/shell/lib.sh
. "$(dirname "$0")/lib.sh"

client() {
    PATH=$work/shims:$PATH git "$@"
}
clones_and_pushes local "file://$work/repo.git"
