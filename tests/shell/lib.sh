# shellcheck shell=sh
# Shared by the shell scenarios. They take the git-throttle executable as their argument.
set -eu
binary=$1
limit=2
clients=6
work=$(mktemp -d)
started=''
# shellcheck disable=SC2086 # one word for each process
trap 'touch "$work/go"; kill $started 2>/dev/null || true; wait; rm -rf "$work"' EXIT

unset GIT_EXEC_PATH GIT_DIR XDG_CONFIG_HOME GIT_THROTTLE_GIT
export HOME="$work" GIT_CONFIG_NOSYSTEM=1 GIT_THROTTLE_CONFIG="$work/config.toml" GIT_THROTTLE_STATE_DIR="$work/state"
git config --global user.name Test
git config --global user.email test@example.com
git config --global init.defaultBranch main

fail() {
    echo "FAILED: $*" >&2
    "$binary" status >&2
    exit 1
}

# await WHAT COMMAND...
await() {
    what=$1 tries=0
    shift
    until "$@"; do
        tries=$((tries + 1))
        [ "$tries" -lt 1200 ] || fail "gave up waiting for $what"
        sleep 0.05
    done
}

# The judge is outside the product: this stands in for the real git, notes how many of it are alive,
# and holds each one until the file `go` exists.
mkdir "$work/alive"
cat >"$work/counting-git" <<END
#!/bin/sh
mkdir "$work/alive/\$\$"
ls "$work/alive" | wc -l >>"$work/counts"
until [ -e "$work/go" ] || [ ! -d "$work" ]; do sleep 0.02; done
"$(command -v git)" "\$@"
status=\$?
rmdir "$work/alive/\$\$"
exit \$status
END
chmod +x "$work/counting-git"

printf 'git = "%s"\n[hosting]\nstrategy = "fixed"\nfixed.limit = %s\n' "$work/counting-git" "$limit" >"$GIT_THROTTLE_CONFIG"
"$binary" install-shims "$work/shims" >/dev/null

git init -q "$work/source"
git -C "$work/source" commit -q --allow-empty -m first
git clone -q --bare "$work/source" "$work/repo.git"

pool_is_full() {
    [ "$(wc -l <"$work/counts")" -eq "$limit" ] && "$binary" status | grep -q "$limit running, $1 queued"
}

# storm NAME FUNCTION: runs FUNCTION N for each client at once, and checks the limit and the results.
storm() {
    rm -rf "$work/go" "$work/clones"
    : >"$work/counts"
    jobs=''
    for number in $(seq "$clients"); do
        "$2" "$number" &
        jobs="$jobs $!"
    done
    await "$1 to fill the pool" pool_is_full $((clients - limit))
    touch "$work/go"
    for job in $jobs; do
        wait "$job" || fail "$1: a client failed"
    done
    [ "$(wc -l <"$work/counts")" -eq "$clients" ] || fail "$1: not every client was served once"
    peak=$(sort -n "$work/counts" | tail -n 1)
    [ "$peak" -eq "$limit" ] || fail "$1: $peak ran at once, with a limit of $limit"
    echo "ok: $1"
}

# clones_and_pushes NAME URL: a storm of each, in protocols 0 and 2. `client` is the git to use.
clones_and_pushes() {
    url=$2
    for protocol in 0 2; do
        storm "$1 clones, protocol $protocol" clone_one
        storm "$1 pushes, protocol $protocol" push_one
    done
    git -C "$work/repo.git" fsck --no-progress || fail "$1: fsck"
}

clone_one() {
    client -c protocol.version="$protocol" clone -q "$url" "$work/clones/$1" &&
        [ "$(git -C "$work/clones/$1" log --format=%s)" = first ]
}

push_one() {
    branch=$(basename "$(mktemp -u)")
    client -C "$work/source" -c protocol.version="$protocol" push -q "$url" "HEAD:refs/heads/$branch-$1" &&
        git -C "$work/repo.git" rev-parse -q --verify "$branch-$1" >/dev/null
}
