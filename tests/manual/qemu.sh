#!/bin/sh
# Checks the load readers against a real cgroup v2 kernel: Debian's, booted in QEMU with no network.
# Needs qemu-system-x86, busybox-static and cpio. Takes a static git-throttle as its argument.
set -eu
binary=$(realpath "$1")
guest=$(dirname "$(realpath "$0")")/qemu-guest.sh
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

apt-get download -qq "$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: \(linux-image.*\)/\1/p')"
dpkg-deb --fsys-tarfile ./*.deb | tar -x ./boot
mkdir -p root/bin
cp "$(command -v busybox)" "$binary" root/bin
ln -s busybox root/bin/sh
cp "$guest" root/init
(cd root && find . | cpio --quiet -o -H newc) >initrd

timeout 600 qemu-system-x86_64 -m 1536 -smp 2 -nographic -no-reboot -nic none -kernel boot/vmlinuz-* \
    -initrd initrd -append 'console=ttyS0 loglevel=0 panic=-1' </dev/null | tee console | grep -a -E 'ok:|FAILED|Linux|limit|backoff'
grep -aq 'ok: all' console
