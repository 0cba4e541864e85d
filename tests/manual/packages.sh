#!/bin/sh
# Shows that the .deb, `cargo install` and install.sh each give a working throttle outside the checkout.
# Also that removing the package undoes `enable`. Needs root, sshd and cargo-deb. The package is installed in a private
# mount namespace.
set -eu
cd "$(dirname "$0")/../.."
project=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r tests/shell "$scratch/shell"

# check BINARY
check() {
    (cd / && "$scratch/shell/local.sh" "$1")
    if ldd "$1" >/dev/null 2>&1; then echo "$1: dynamic"; else echo "$1: static"; fi
}

./install.sh --prefix "$scratch/script"
check "$scratch/script/bin/git-throttle"
cargo install --locked --path . --root "$scratch/path"
check "$scratch/path/bin/git-throttle"
(cd / && cargo install --locked --git "file://$project" --root "$scratch/git" git-throttle)
check "$scratch/git/bin/git-throttle"

cargo deb --target "$(rustc --print host-tuple)" --output "$scratch/git-throttle.deb"
cat >"$scratch/in-namespace" <<'END'
for folder in usr etc var; do
    mkdir $folder $folder.work
    mount -t overlay -o "lowerdir=/$folder,upperdir=$folder,workdir=$folder.work" overlay /$folder
done
mount -t tmpfs shm /dev/shm
mount -t tmpfs run /run
mkdir /run/sshd
dpkg -i git-throttle.deb
git init -q repo
git clone -q "file://$PWD/repo" untouched
[ -z "$(ls /dev/shm)" ]
/usr/libexec/git-throttle/git clone -q "file://$PWD/repo" throttled
git throttle status | grep '1 admitted'
git throttle config >/dev/null
grep /usr/libexec/git-throttle/git-http-backend /usr/share/git-throttle/shims/nginx.conf
shell/local.sh /usr/bin/git-throttle
if ldd /usr/bin/git-throttle; then exit 1; fi

useradd --system --create-home --home-dir /var/lib/served --shell /usr/bin/git-shell served
cksum /etc/passwd /etc/ssh/sshd_config >before
usermod --shell /usr/libexec/git-throttle/git-shell served
if dpkg --remove git-throttle; then exit 1; fi
[ -x /usr/libexec/git-throttle/git-shell ]
usermod --shell /usr/bin/git-shell served
git throttle enable ssh --account served --yes
dpkg -i git-throttle.deb
[ -x "$(getent passwd served | grep -o '/usr/libexec/git-throttle/.*')" ]
dpkg --purge git-throttle
[ ! -e /usr/libexec/git-throttle ]
[ ! -e /etc/git-throttle ]
cksum /etc/passwd /etc/ssh/sshd_config | cmp - before
END
(cd "$scratch" && PATH=$PATH:/usr/sbin unshare --mount sh -eu in-namespace)
echo "All four work."
