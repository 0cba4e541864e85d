#!/bin/sh
# Shows that the tarball, the .deb, the .rpm and `cargo install --git` each give a working throttle outside the checkout.
# Also that removing a package undoes `enable`. Needs root, sshd and rpm, and the files that contrib/release.sh has built.
# Each package is installed in a private mount namespace.
set -eu
cd "$(dirname "$0")/../.."
project=$PWD
files=${CARGO_TARGET_DIR:-$project/target}/release-files
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r tests/shell "$scratch/shell"
(cd "$files" && sha256sum --check --quiet SHA256SUMS)
cd "$scratch"

tar -xf "$files"/*-"$(uname -m)"-linux.tar.gz
# With no compiler on PATH.
PATH=/usr/bin:/bin sh ./git-throttle-*/install.sh --prefix "$scratch/tarball"
shell/local.sh "$scratch/tarball/bin/git-throttle"

cat >in-namespace <<'END'
layers=$(mktemp -d -p .)
for folder in usr etc var; do
    mkdir $layers/$folder $layers/$folder.work
    mount -t overlay -o "lowerdir=/$folder,upperdir=$layers/$folder,workdir=$layers/$folder.work" overlay /$folder
done
mount -t tmpfs shm /dev/shm
mount -t tmpfs run /run
mkdir /run/sshd
rm -rf repo untouched throttled
$INSTALL "$PACKAGE"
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
if $REMOVE git-throttle; then exit 1; fi
[ -x /usr/libexec/git-throttle/git-shell ]
usermod --shell /usr/bin/git-shell served
git throttle enable ssh --account served --yes
$INSTALL "$PACKAGE"
[ -x "$(getent passwd served | grep -o '/usr/libexec/git-throttle/.*')" ]
$REMOVE git-throttle
[ ! -e /usr/libexec/git-throttle ]
[ ! -e /etc/git-throttle ]
cksum /etc/passwd /etc/ssh/sshd_config | cmp - before
END

# check PACKAGE INSTALL REMOVE
check() {
    PACKAGE=$1 INSTALL=$2 REMOVE=$3 PATH=$PATH:/usr/sbin unshare --mount sh -eu in-namespace
}
check "$files"/*_"$(dpkg --print-architecture)".deb 'dpkg -i' 'dpkg --purge'
# The host's git is Debian's, so rpm does not know of it.
check "$files"/*."$(uname -m)".rpm 'rpm --dbpath /var/lib/rpm -U --nodeps --replacepkgs' 'rpm --dbpath /var/lib/rpm -e'

cargo install --locked --git "file://$project" --root "$scratch/git" git-throttle
shell/local.sh "$scratch/git/bin/git-throttle"
"$scratch/git/bin/git-throttle" storm --clients 4
echo "All four work."
