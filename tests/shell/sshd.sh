#!/bin/sh
# Concurrent real clones and pushes through a real sshd on loopback, by PATH and by ForceCommand.
# shellcheck source=tests/shell/lib.sh
. "$(dirname "$0")/lib.sh"

ssh-keygen -q -t ed25519 -N '' -f "$work/host"
ssh-keygen -q -t ed25519 -N '' -f "$work/key"
[ "$(id -u)" -ne 0 ] || mkdir -p /run/sshd
export GIT_SSH_COMMAND="ssh -F /dev/null -i $work/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"

client() {
    git "$@"
}

settled() {
    [ -s "$work/sshd.pid" ] || ! kill -0 "$sshd" 2>/dev/null
}

# start_sshd LINE: on the first free port, with LINE in its config.
start_sshd() {
    rm -f "$work/sshd.pid"
    for port in $(shuf -i 20000-29999 -n 20); do
        printf '%s\n' "ListenAddress 127.0.0.1:$port" "HostKey $work/host" "PidFile $work/sshd.pid" \
            "AuthorizedKeysFile $work/key.pub" 'StrictModes no' 'UsePAM no' 'PasswordAuthentication no' \
            'AcceptEnv GIT_*' "$1" >"$work/sshd_config"
        "$(PATH=$PATH:/usr/sbin command -v sshd)" -D -f "$work/sshd_config" -E "$work/sshd.log" &
        sshd=$!
        started="$started $sshd"
        await sshd settled
        [ ! -s "$work/sshd.pid" ] || return 0
    done
    fail "sshd did not start: $(cat "$work/sshd.log")"
}

start_sshd "SetEnv HOME=$work PATH=$work/shims:$PATH GIT_THROTTLE_CONFIG=$GIT_THROTTLE_CONFIG GIT_THROTTLE_STATE_DIR=$work/state"
clones_and_pushes "sshd PATH" "ssh://127.0.0.1:$port$work/repo.git"

start_sshd "SetEnv HOME=$work
ForceCommand $binary --config $GIT_THROTTLE_CONFIG --state-dir $work/state shell"
# A client who can set variables must not be able to choose its own pool.
GIT_SSH_COMMAND="$GIT_SSH_COMMAND -o 'SetEnv=GIT_THROTTLE_GIT=/bin/false'"
clones_and_pushes "sshd ForceCommand" "ssh://127.0.0.1:$port$work/repo.git"

if sh -c "$GIT_SSH_COMMAND -p $port 127.0.0.1 touch $work/escaped" 2>"$work/said" || [ -e "$work/escaped" ]; then
    fail "ForceCommand ran another command"
fi
grep -q 'refused' "$work/said" || fail "no reason was given: $(cat "$work/said")"
