#!/bin/sh
# The first process of a guest that qemu.sh boots: a storm of clones that is too much for its memory.
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /tmp
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
export HOME=/tmp PATH=/usr/bin:/bin GIT_TEMPLATE_DIR=

fail() {
    echo "FAILED: $1"
    git-throttle status
    poweroff -f
}

oom_kills() {
    sed -n 's/^oom_kill //p' /proc/vmstat
}

# storm PROGRAM: four clones, whose packs are thrown away. Each leaves a file if it is served.
storm() {
    rm -f served.*
    for n in $(seq 4); do
        REMOTE_USER=runner$n "$1" --stateless-rpc /heavy.git <request >/dev/null 2>&1 && touch "served.$n" &
    done
}

cd /tmp || fail "no /tmp"
git-throttle install-shims /shims >/dev/null
git config --global safe.directory '*'
printf '0032want %s\n00000009done\n' "$(git -C /heavy.git rev-parse HEAD)" >request
git init -q --bare -b main tiny.git
git init -q --bare -b main pushed.git
git init -q -b main mine
git -C mine -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m one
mkdir -p pushed.git/hooks
printf '#!/bin/sh\ntouch /tmp/pushing\nuntil [ -e /tmp/go ]; do sleep 1; done\n' >pushed.git/hooks/pre-receive
chmod +x pushed.git/hooks/pre-receive

git -C /packed.git push -q --receive-pack /shims/git-receive-pack file:///tmp/pushed.git main &
push=$!
storm /shims/git-upload-pack
until [ -e pushing ]; do sleep 1; done
git -C mine push -q --receive-pack /shims/git-receive-pack file:///tmp/tiny.git main || fail "a small push"
git clone -q --upload-pack /shims/git-upload-pack file:///tmp/tiny.git small || fail "a small clone"
[ "$(echo served.*)" = 'served.*' ] || fail "small work waited for a clone to end"
echo "ok: small work is served beside a big push and a storm"
touch go
wait "$push" || fail "the big push"
wait
[ "$(echo served.* | wc -w) $(oom_kills)" = '4 0' ] || fail "the storm: $(echo served.*), $(oom_kills) OOM kills"
echo "ok: every clone is served, and nothing is killed"

# Each archive and each push holds a file of 100 MiB.
rm -f served.*
for n in $(seq 6); do
    git init -q --bare "target$n.git"
    git -C "target$n.git" config receive.unpackLimit 1
    { REMOTE_USER=reader$n git archive --exec /shims/git-upload-archive --remote /file.git main >/dev/null && touch "served.a$n"; } &
    { REMOTE_USER=writer$n /shims/git-receive-pack --stateless-rpc "target$n.git" </push | grep -q 'ok refs' && touch "served.p$n"; } &
done
wait
[ "$(echo served.* | wc -w) $(oom_kills)" = '12 0' ] || fail "archives and pushes: $(echo served.*), $(oom_kills) OOM kills"
echo "ok: every archive and push is served, and nothing is killed"

printf '0032want %s\n00000009done\n' "$(git -C /huge.git rev-parse HEAD)" >huge
/shims/git-upload-pack --stateless-rpc /huge.git <huge >pack 2>/dev/null || fail "one huge clone"
[ "$(oom_kills)" = 0 ] || fail "one huge clone: $(oom_kills) OOM kills"
/usr/bin/git-upload-pack --stateless-rpc /huge.git <huge >/dev/null 2>&1 && fail "the huge clone is too light to show anything"
echo "ok: one clone for which plain git is killed is served, in $(wc -c <pack) bytes"

killed=$(oom_kills)
storm /usr/bin/git-upload-pack
wait
[ "$(oom_kills)" -gt "$killed" ] || fail "the storm is too light to show anything"
echo "ok: with plain git, the same storm has $(($(oom_kills) - killed)) OOM kills"
echo "ok: all"
poweroff -f
