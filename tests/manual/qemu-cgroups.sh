#!/bin/sh
# The first process of a guest that qemu.sh boots: the load readers, under real cgroup limits.
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /tmp /etc/git-throttle
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /dev/shm
uname -sr

fail() {
    echo "FAILED: $1"
    git-throttle status
    poweroff -f
}

# expect WHAT PATTERN: waits for `status` to show it.
expect() {
    for _ in $(seq 200); do
        if git-throttle status | grep -q "$2"; then
            echo "ok: $1"
            return
        fi
        sleep 0.2
    done
    fail "$1"
}

# inside COMMAND...: in a child of the limited cgroup, so that the limits are an ancestor's.
inside() {
    sh -c 'echo $$ >/sys/fs/cgroup/git/login/cgroup.procs; exec "$@"' sh "$@"
}

cd /sys/fs/cgroup || fail "no cgroups"
echo '+cpu +memory' >cgroup.subtree_control
mkdir -p git/login
echo '+cpu +memory' >git/cgroup.subtree_control
echo '25000 100000' >git/cpu.max
echo 200M >git/memory.max
inside git-throttle status | grep -q 'of 0.25, memory .* of 200 MiB' || fail "sized by the quota"
echo "ok: sized by the quota and the memory limit of an ancestor"

printf '%s\n' 'cgroup = "/git/login"' 'cpus = 2' '[hosting]' 'strategy = "aimd"' 'interval = 1' >/etc/git-throttle/config.toml
git-throttle run -- true
expect "calm at first" 'calm round'
inside timeout 8 sh -c 'while :; do :; done' &
expect "throttling is seen from outside the cgroup" 'backoff:.*cpu throttled'
expect "cpu is measured against the quota" 'cpu \(9.\|100\)% of'
wait
inside timeout 8 sh -c 'for n in 1 2 3; do timeout 8 sh -c "while :; do :; done" & done; wait' &
expect "cpu pressure" 'backoff:.*cpu pressure'
wait
echo max >git/cpu.max
expect "calm again" 'calm round'

mount -t tmpfs tmp /tmp
inside dd if=/dev/zero of=/tmp/fill bs=1M count=186 2>/dev/null
expect "memory that cannot be reclaimed" 'backoff:.*memory 9.% full'
rm /tmp/fill
expect "calm once it is freed" 'calm round'
inside tail /dev/zero
expect "an OOM kill" 'oom_kill [1-9]'

# Waiters must neither time out nor stop when the date is set.
printf '%s\n' 'hosting = 1' >/etc/git-throttle/config.toml
mkfifo /tmp/go
git-throttle run -- cat /tmp/go >/dev/null &
expect "a holder" '1 running'
git-throttle run -- touch /tmp/served &
waiter=$!
expect "a waiter" '1 queued'
date -s 2040-01-01 >/dev/null && sleep 1 && date -s 2001-01-01 >/dev/null
[ ! -e /tmp/served ] || fail "served too soon"
echo >/tmp/go
wait "$waiter" || fail "the date was set, and the waiter failed"
echo "ok: the date leapt forward and back under a queue"
echo "ok: all"
poweroff -f
