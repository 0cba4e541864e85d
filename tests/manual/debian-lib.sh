# shellcheck shell=sh
# What the stories in debian.sh's guest use.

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

make_work() {
    git init -q -b main work
    seq 300000 >work/numbers
    git -C work add .
    git -C work -c user.name=A -c user.email=a@example.com commit -q -m first
}

# protect SERVER OPTION...
protect() {
    git-throttle enable "$@" --yes >said 2>&1 || { cat said; fail "enable $*"; }
    grep -E '^(Then|Protected)' said
    grep -q '^Protected' said
}

is_well() {
    git-throttle doctor >said || { cat said; fail doctor; }
}

# is_held COMMAND...
is_held() {
    git-throttle pause >/dev/null
    "$@" &
    await sh -c 'git-throttle status | grep -q "1 queued"'
    git-throttle resume >/dev/null
    wait $!
    rm -rf clone
}

hits() {
    git-throttle cache --json | grep -o '"hits": *[0-9]*' | head -n 1
}

# queues_and_is_cached URL
queues_and_is_cached() {
    is_held git clone -q "$1" clone
    hits_before=$(hits)
    for _ in 1 2 3 4; do
        git clone -q --bare "$1" clone
        rm -rf clone
    done
    [ "$(hits)" != "$hits_before" ] || fail "$1 has had nothing from the cache"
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
