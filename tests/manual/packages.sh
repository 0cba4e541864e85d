#!/bin/sh
# Shows that the .deb, `cargo install` and install.sh each give a working throttle outside the checkout.
# Needs root and cargo-deb. The package is installed in a private mount namespace.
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
dpkg --purge git-throttle
[ ! -e /usr/libexec/git-throttle ]
END
(cd "$scratch" && unshare --mount sh -eu in-namespace)
echo "All four work."
