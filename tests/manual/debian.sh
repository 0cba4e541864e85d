#!/bin/sh
# Runs an operator's story on a stock Debian 13 with systemd, in QEMU. The guest can reach nothing, and is reached only by
# one port on loopback. Needs root, mmdebstrap, qemu-system-x86, policycoreutils, cargo-deb, the Gitea that
# tests/run has fetched, and the files that contrib/release.sh has built. The argument `elsewhere` or `selinux` picks another story.
set -eu
cd "$(dirname "$0")/../.."
PATH=$PATH:/usr/sbin:/sbin
image=$PWD/target/tools/debian-13
port=${PORT:-2213}
scratch=$(mktemp -d)
machine=''
trap '[ -z "$machine" ] || kill "$machine"; rm -rf "$scratch"' EXIT

if [ ! -e "$image/disk" ]; then
    packages=systemd-sysv,libpam-systemd,dbus,udev,linux-image-cloud-amd64,iproute2,procps,sudo,curl,logrotate,git
    packages=$packages,openssh-server,gitolite3,nginx-light,fcgiwrap,apache2,prometheus-node-exporter
    packages=$packages,selinux-policy-default,policycoreutils,selinux-utils
    mmdebstrap --quiet --variant=important --include="$packages" trixie "$scratch/root"
    mkdir -p "$image"
    rm -f "$image/key"
    ssh-keygen -q -t ed25519 -N '' -f "$image/key"
    install -D -m 600 "$image/key.pub" "$scratch/root/root/.ssh/authorized_keys"
    echo '/dev/vda / ext4 defaults 0 0' >"$scratch/root/etc/fstab"
    echo localhost >"$scratch/root/etc/hostname"
    printf '%s\n' '[Match]' 'Type=ether' '[Network]' 'Address=10.0.2.15/24' >"$scratch/root/etc/systemd/network/port.network"
    systemctl --quiet --root "$scratch/root" enable systemd-networkd.service
    # The two web servers cannot both have port 80.
    sed -i 's/^Listen 80$/Listen 8080/' "$scratch/root/etc/apache2/ports.conf"
    # SELinux is on only in the story that asks the kernel for it.
    sed -i 's/^SELINUX=.*/SELINUX=enforcing/' "$scratch/root/etc/selinux/config"
    contexts=$scratch/root/etc/selinux/default/contexts/files/file_contexts
    setfiles -F -r "$scratch/root" "$contexts" "$scratch/root"
    cp "$scratch"/root/boot/vmlinuz-* "$image/kernel"
    cp "$scratch"/root/boot/initrd.img-* "$image/initrd"
    mke2fs -q -t ext4 -d "$scratch/root" "$image/disk.new" 4G
    mv "$image/disk.new" "$image/disk"
fi

cp "${CARGO_TARGET_DIR:-target}"/release-files/*_amd64.deb "$scratch/first.deb"
cargo deb --quiet --target x86_64-unknown-linux-gnu --no-build --deb-revision 2 --output "$scratch/second.deb" >/dev/null

options='root=/dev/vda rw console=ttyS0 quiet'
# That unit, which nothing needs, fails under Debian's policy.
[ "${1:-}" != selinux ] || options="$options security=selinux systemd.mask=systemd-network-generator.service"
timeout 3600 qemu-system-x86_64 -m 3072 -smp 2 -display none -serial "file:$image/console" \
    -nic "user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:$port-:22" \
    -drive "file=$image/disk,format=raw,if=virtio,snapshot=on" \
    -kernel "$image/kernel" -initrd "$image/initrd" -append "$options" &
machine=$!

guest() {
    ssh -F /dev/null -i "$image/key" -p "$port" -o BatchMode=yes -o ConnectTimeout=10 -o LogLevel=ERROR \
        -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null root@127.0.0.1 "$@"
}

# await_boot OLD_BOOT_ID
await_boot() {
    until boot=$(guest cat /proc/sys/kernel/random/boot_id 2>/dev/null) && [ "$boot" != "$1" ]; do
        kill -0 "$machine"
        sleep 2
    done
    guest systemctl is-system-running --wait
}

reboot_guest() {
    guest systemctl reboot || true
    await_boot "$boot"
}

await_boot ''
cp tests/manual/debian-*.sh "$scratch"
cp -L target/tools/usr/bin/gitea "$scratch"
(cd "$scratch" && tar -c ./*.deb ./*.sh gitea) | guest tar -x
case ${1:-} in
elsewhere)
    guest sh debian-elsewhere.sh set_up_servers protect_logins protect_nginx protect_gitea
    ;;
selinux)
    guest sh debian-selinux.sh set_up_servers protect_logins protect_apache
    reboot_guest
    guest sh debian-selinux.sh after_a_boot purge
    ;;
*)
    guest sh debian-story.sh set_up_servers keep_limits protect_logins protect_gitea protect_web_servers run_units storm
    reboot_guest
    guest sh debian-story.sh after_a_boot upgrade purge
    ;;
esac
echo 'The whole story holds.'
