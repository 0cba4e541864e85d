#!/bin/sh
# Checks the load readers and a 512 MiB host on a real kernel: Debian's, booted in QEMU with no network.
# Needs qemu-system-x86, busybox-static and cpio. Takes a static git-throttle as its argument.
set -eu
binary=$(realpath "$1")
guests=$(dirname "$(realpath "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

apt-get download -qq "$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: \(linux-image.*\)/\1/p')"
dpkg-deb --fsys-tarfile ./*.deb | tar -x ./boot
mkdir -p root/bin
cp "$(command -v busybox)" root/bin
cp "$binary" root/bin/git-throttle
ln -s busybox root/bin/sh

# boot SCRIPT MIB
boot() {
    cp "$guests/$1" root/init
    (cd root && find . | cpio --quiet -o -H newc) >initrd
    timeout 900 qemu-system-x86_64 -m "$2" -smp 2 -nographic -no-reboot -nic none -kernel boot/vmlinuz-* \
        -initrd initrd -append 'console=ttyS0 loglevel=0 panic=-1' </dev/null | tee console | grep -a -E 'ok:|FAILED|Linux|limit|backoff'
    grep -aq 'ok: all' console
}

# versions SIZE REPO: twelve loose versions of a large file. The search for deltas holds ten of them at once.
versions() {
    git init -q -b main work
    for n in $(seq 12); do
        yes "version $n" | head -c "$1" >work/large
        git -C work add large
        git -C work -c user.name=A -c user.email=a@example.com commit -q -m "$n"
    done
    mv work/.git "$2"
}

boot qemu-cgroups.sh 1536

# shellcheck disable=SC2046 # one word for each library
cp -L --parents /usr/bin/git $(ldd /usr/bin/git | grep -o '/[^ ]*') root
ln -s git root/usr/bin/git-upload-pack
ln -s git root/usr/bin/git-receive-pack
ln -s git root/usr/bin/git-upload-archive
mkdir -p root/usr/lib/git-core
ln -s ../../bin/git root/usr/lib/git-core/git
versions 10M root/heavy.git
git clone -q --bare --no-local root/heavy.git root/packed.git
# With a file this large, one clone is too much.
versions 48M root/huge.git
git init -q -b main file
yes | head -c 100M >file/large
git -C file add large
git -C file -c user.name=A -c user.email=a@example.com commit -q -m large
git clone -q --bare --no-local file root/file.git
printf '0074%040d %s refs/heads/main\0 report-status0000' 0 "$(git -C file rev-parse main)" >root/push
cat root/file.git/objects/pack/*.pack >>root/push
boot qemu-small-host.sh 512
