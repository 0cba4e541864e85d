#!/bin/sh
# Runs a storm through an aarch64 binary, with Debian's arm64 kernel and git, in QEMU with no network.
# Needs root, mmdebstrap, qemu-system-arm and cpio. Takes the release's aarch64 tarball as its argument.
set -eu
tarball=$(realpath "$1")
tests=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

mmdebstrap --quiet --variant=extract --architectures=arm64 --skip=check/qemu \
    --include=git,busybox-static,dash,coreutils,findutils,sed,grep,linux-image-cloud-arm64 trixie root
mv root/boot/vmlinuz-* kernel
rm -rf root/usr/lib/modules root/usr/share/doc root/usr/share/locale root/usr/share/perl root/var/cache root/var/lib/apt
for folder in bin lib sbin; do
    [ -e root/$folder ] || ln -s usr/$folder root/$folder
done
mkdir root/release
tar -C root/release --strip-components=1 -xf "$tarball"
cp -r "$tests/shell" root/shell
# A small repository, since the emulated CPU is slow.
git clone -q --bare --no-local --single-branch "$tests/.." root/project.git
cat >root/init <<'END'
#!/bin/sh
mkdir -p /proc /sys /dev /tmp /busybox
/usr/bin/busybox --install -s /busybox
export HOME=/tmp PATH=/usr/local/bin:/usr/bin:/busybox
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
chmod 755 /
uname -m && /release/install.sh && git-throttle --version && /shell/local.sh /usr/local/bin/git-throttle &&
    git-throttle storm --clients 8 /project.git 2>/dev/null && echo 'ok: all'
poweroff -f
END
chmod 755 root/init
(cd root && find . | cpio --quiet -o -H newc) >initrd
timeout 1800 qemu-system-aarch64 -machine virt -cpu cortex-a72 -m 3072 -smp 2 -nographic -no-reboot -nic none \
    -kernel kernel -initrd initrd -append 'console=ttyAMA0 loglevel=0 panic=-1' </dev/null | tee console
grep -aq 'ok: all' console
# No clone has failed.
grep -aqE '^throttled .* [KMG]iB +0 ' console
