#!/bin/sh
# Renews src/sys/hot.ld's list of the Rust functions that a shim runs, the commonest path first. Needs valgrind.
set -eu
cd "$(dirname "$0")/../.."
script=$PWD/src/sys/hot.ld
cargo rustc --release --bin git-throttle -- -C strip=none
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp target/*/release/git-throttle "$scratch"
cd "$scratch"
./git-throttle install-shims shims
git init -q repo
for n in 1 2; do git -C repo -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m $n; done
printf '%s\n--not\n%s\n\n' "$(git -C repo rev-parse HEAD)" "$(git -C repo rev-parse HEAD~)" >request
mkdir -p .config/git-throttle
export HOME="$scratch" GIT_THROTTLE_STATE_DIR="$scratch/state" GIT_THROTTLE_SCRATCH="$scratch"

# Lists the functions that a command runs, up to its exec. A first run makes its files.
trace() {
    for tool in '' "valgrind -q --tool=callgrind --demangle=no --compress-strings=no --dump-before=execve --callgrind-out-file=$scratch/out.%p"; do
        # shellcheck disable=SC2086 # a command and its options
        (cd repo/.git && $holder $tool "$@" <"$scratch/request" >/dev/null 2>&1) || true
    done
    sed -n "s/^fn=\(_[RZ][^']*\).*/\1/p" out.* | sort -u
    rm out.*
}

pack_stage() {
    holder="$scratch/git-throttle run --pool refs -- env GIT_THROTTLE_OPERATION=1 GIT_THROTTLE_ENTRY=1"
    trace "$scratch/git-throttle" git pack-objects --revs --stdout --include-tag
}

# Runs a command that has to wait for a ticket, long enough to get a notice.
queued() {
    "$scratch/git-throttle" run -- sleep 4 &
    until "$scratch/git-throttle" status --json | grep -q '"running": *1'; do sleep 0.1; done
    "$@"
    wait
}

{
    holder=''
    for option in --advertise-refs --stateless-rpc; do
        trace "$scratch/shims/git-upload-pack" $option .
    done
    pack_stage
    printf "pack_objects_cache.enabled = true\n[[class]]\nname = 'a'\nclient = ['a*', '10.0.0.0/8']\n" >.config/git-throttle/config.toml
    ./git-throttle block --repo '/other*' >/dev/null
    pack_stage
    printf "[hosting]\nstrategy = 'fixed'\nfixed.limit = 1\n" >.config/git-throttle/config.toml
    holder=queued
    trace "$scratch/git-throttle" run -- true
} | sed -E 's/\..*//; s/Cs[0-9a-zA-Z]+_/Cs*_/g; s/B[0-9a-zA-Z]{1,2}_/B*_/g' | awk '!seen[$0]++ { print "    *(.text.*" $0 "*)" }' >functions
sed '/from here on/q' "$script" | cat - functions >new.ld
printf '  }\n} INSERT BEFORE .text;\n' >>new.ld
cp new.ld "$script"
