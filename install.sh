#!/bin/sh
# Installs git-throttle. It changes nothing about git until you run `git-throttle enable`.
set -eu

usage() {
    cat <<'END'
usage: ./install.sh [--prefix DIR] [--shared GROUP] [--binary FILE] [--uninstall]

  --prefix DIR     binary in DIR/bin, shims in DIR/libexec/git-throttle (default /usr/local)
  --shared GROUP   one pool, in /run/git-throttle, for all accounts in GROUP (needs root)
  --binary FILE    install this executable [default: the tarball's own, or else one built with cargo]
  --uninstall      remove what was installed under DIR; config files and the history stay.
                   It undoes `enable`, removes the cached packs, and stops if a server still needs it.
                   With --shared, its tmpfiles.d entry goes too

DESTDIR, if set, goes before every path that is written.
END
}

die() {
    printf 'install.sh: %s\n' "$1" >&2
    exit "${2:-1}"
}

prefix=/usr/local group='' binary='' uninstall=''
while [ $# -gt 0 ]; do
    option=$1
    shift
    case $option in
        --uninstall) uninstall=yes; continue ;;
        -h | --help) usage; exit 0 ;;
        --prefix=* | --shared=* | --binary=*) value=${option#*=} ;;
        --prefix | --shared | --binary) value=${1:-}; [ $# -eq 0 ] || shift ;;
        *) usage >&2; die "unknown option $option" 2 ;;
    esac
    [ -n "$value" ] || die "${option%%=*} needs a value" 2
    case $option in
        --prefix*) prefix=$value ;;
        --shared*) group=$value ;;
        --binary*) binary=$value ;;
    esac
done
case $prefix in /*) ;; *) prefix=$PWD/$prefix ;; esac
prefix=${prefix%/}

umask 022
source=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
destdir=${DESTDIR:-}
root=$destdir$prefix
program=$root/bin/git-throttle
shims=$root/libexec/git-throttle
state=$destdir/run/git-throttle
tmpfiles=$destdir/etc/tmpfiles.d/git-throttle.conf

# Root runs what is installed, so no other account may be able to change it, or a folder or link on the way.
ensure_roots_own() {
    path=$1
    while [ "$path" != / ]; do
        foreign=$(find "$path" -maxdepth 0 \( ! -user 0 -o ! -type l ! -perm -1000 -perm /022 \) 2>/dev/null || true)
        [ -z "$foreign" ] || die "an account other than root can change $path; give it to root, or choose another --prefix"
        path=$(dirname "$path")
    done
}

# Gives the folder $1 to the group. It is closed meanwhile, so that no member can swap a file for a link to root's.
share() {
    [ "$(stat -c %U:%G:%a "$1" 2>/dev/null)" != "root:$group:2770" ] || return 0
    mkdir -p "$1"
    chown root:0 "$1"
    chmod 700 "$1"
    find "$1" -mindepth 1 -maxdepth 1 ! -type d -links 1 -exec chgrp -h "$group" {} +
    chgrp "$group" "$1"
    chmod 2770 "$1"
}

if [ "$(id -u)" -eq 0 ] && [ -z "$destdir" ]; then
    for written in "$program" "$shims" "$root/share/git-throttle" "$root/share/man/man1" "$root/share/man/man5"; do
        ensure_roots_own "$written"
        # What is yet to be made goes into the nearest folder that is there.
        until [ -e "$written" ] || [ -L "$written" ]; do written=$(dirname "$written"); done
        resolved=$(realpath "$written") || die "$written leads nowhere"
        ensure_roots_own "$resolved"
    done
fi

# Calls $1 with each file's source and its place under DIR/share.
each_file() {
    "$1" man/git-throttle.1 man/man1/git-throttle.1
    "$1" man/git-throttle.5 man/man5/git-throttle.5
    "$1" contrib/completions/git-throttle.bash bash-completion/completions/git-throttle
    "$1" contrib/completions/git-throttle.zsh zsh/site-functions/_git-throttle
    "$1" contrib/completions/git-throttle.fish fish/vendor_completions.d/git-throttle.fish
    "$1" CHANGELOG.md git-throttle/CHANGELOG.md
    "$1" SECURITY.md git-throttle/SECURITY.md
    for path in "$source"/shims/* "$source"/contrib/*.* "$source"/contrib/haproxy/* "$source"/contrib/prometheus/* \
        "$source"/contrib/container/* "$source"/docs/*; do
        case $path in *.test.yml | */release.sh) continue ;; esac
        name=${path#"$source"/}
        "$1" "$name" "git-throttle/${name#contrib/}"
    done
}

# Snippets are written for /usr/local.
put() {
    mkdir -p "$(dirname "$root/share/$2")"
    rm -f "$root/share/$2"
    escaped=$(printf '%s' "$prefix" | sed 's/[\\&|]/\\&/g')
    case $1 in docs/*) cp "$source/$1" "$root/share/$2"; return ;; esac
    sed -e "s|/usr/local/libexec/git-throttle|$escaped/libexec/git-throttle|g" \
        -e "s|/usr/local/bin/git-throttle|$escaped/bin/git-throttle|g" "$source/$1" >"$root/share/$2"
}

take() {
    rm -f "$root/share/$2"
}

if [ -n "$uninstall" ]; then
    if [ -x "$program" ] && [ -z "$destdir" ] && "$program" help disable >/dev/null 2>&1; then
        "$program" disable --for-uninstall || die "nothing was removed"
    fi
    [ ! -x "$program" ] || "$program" install-shims --remove "$shims"
    rm -f "$program"
    each_file take
    for folder in /shims /haproxy /prometheus /container /docs ''; do
        rmdir "$root/share/git-throttle$folder" 2>/dev/null || true
    done
    [ -z "$group" ] || rm -f "$tmpfiles"
    echo "Removed git-throttle from $root."
    exit 0
fi

if [ -n "$group" ] && [ -z "$destdir" ]; then
    [ "$(id -u)" -eq 0 ] || die "--shared needs root"
    getent group "$group" >/dev/null || die "there is no group $group; make it with: groupadd --system $group"
    [ ! -L "$state" ] || die "$state is a symlink; remove it first"
fi

if [ -z "$binary" ] && [ -f "$source/git-throttle" ]; then
    binary=$source/git-throttle
elif [ -z "$binary" ]; then
    command -v cargo >/dev/null ||
        die "cargo is not on PATH; use a release's tarball, or build with 'cargo build --release', then pass --binary target/*/release/git-throttle"
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    # From the source folder, whose .cargo/config.toml makes the build static.
    (cd "$source" && PATH=$PATH:$scratch/bin cargo install --locked --path . --root "$scratch")
    binary=$scratch/bin/git-throttle
fi
[ -x "$binary" ] || die "$binary is not an executable"

mkdir -p "$root/bin"
# A rename, so that shims which start meanwhile find either the old file or the new.
cp "$binary" "$program.new"
chmod 755 "$program.new"
if ! "$program.new" --version >/dev/null; then
    rm -f "$program.new"
    die "$binary does not run here, so nothing was changed"
fi
mv -f "$program.new" "$program"
"$program" install-shims --target "$prefix/bin/git-throttle" "$shims"
each_file put
if [ -n "$destdir" ] || { [ "$(id -u)" -eq 0 ] && case $prefix in /usr | /usr/local | /opt/*) true ;; *) false ;; esac; }; then
    mkdir -p "$destdir/etc/git-throttle/conf.d"
fi

if [ -n "$group" ]; then
    mkdir -p "$(dirname "$tmpfiles")"
    printf 'd %s 2770 root %s -\n' /run/git-throttle "$group" /var/lib/git-throttle "$group" >"$tmpfiles"
    if [ -z "$destdir" ]; then
        share "$state"
        share /var/lib/git-throttle
    fi
    echo "Add every account that serves git to the group $group, and restart its service."
fi
echo "Installed $program. To see what it can protect here, run: git-throttle enable"
