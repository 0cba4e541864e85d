# shellcheck shell=sh
# What both stories in debian.sh's guest use.

fail() {
    echo "FAILED: $*"
    exit 1
}

# await COMMAND...
await() {
    for _ in $(seq 300); do
        "$@" >/dev/null 2>&1 && return
        sleep 1
    done
    fail "gave up waiting for: $*"
}

# says TEXT COMMAND...: whatever its exit status
says() {
    text=$1
    shift
    "$@" >said 2>&1 || true
    grep -qF -- "$text" said || { cat said; fail "$* did not say: $text"; }
}

api() {
    curl -fsS -o /dev/null -u alice:secret-123 -H content-type:application/json -d "$2" "localhost:3000/api/v1/$1"
}

# tell CHAPTER...
tell() {
    for chapter; do
        echo "== $chapter"
        $chapter
    done
}
