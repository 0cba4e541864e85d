#!/bin/sh
# Builds a release in target/release-files: for each architecture a tarball, a .deb and an .rpm, and SHA256SUMS.
# usage: contrib/release.sh [ARCHITECTURE...]    x86_64 and aarch64 by default. docs/testing.md says what it needs.
set -eu
cd "$(dirname "$0")/.."
umask 022
[ $# -gt 0 ] || set -- x86_64 aarch64

for program in cargo-deb dpkg-deb rpmbuild readelf; do
    command -v "$program" >/dev/null || { echo "release.sh: $program is not on PATH" >&2; exit 1; }
done
version=$(cargo pkgid | sed 's/.*[#@]//')
target_dir=${CARGO_TARGET_DIR:-$PWD/target}
out=$target_dir/release-files
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
rm -rf "$out"
mkdir -p "$out"

# make_tarball BINARY ARCHITECTURE
make_tarball() {
    name=git-throttle-$version-$2-linux
    mkdir "$scratch/$name"
    cp -r "$1" install.sh LICENSE ./*.md contrib docs man shims "$scratch/$name"
    rm -r "$scratch/$name/contrib/debian" "$scratch/$name/contrib/rpm" "$scratch/$name/contrib/release.sh"
    tar -C "$scratch" --sort=name --owner=0 --group=0 --mode=go-w,a+rX -czf "$out/$name.tar.gz" "$name"
}

# make_rpm DEB ARCHITECTURE. It has the same files as the .deb, so that there is one list of them.
make_rpm() {
    dpkg-deb -x "$1" "$scratch/files-$2"
    rpmbuild --quiet -bb --target "$2-linux" --define "_topdir $scratch/rpm" --define "_version $version" \
        --define "_files $scratch/files-$2" contrib/rpm/git-throttle.spec
    mv "$scratch/rpm/RPMS/$2"/*.rpm "$out"
}

for architecture; do
    target=$architecture-unknown-linux-gnu
    cargo --config "target.$target.linker='$architecture-linux-gnu-gcc'" build --locked --release --target "$target"
    binary=$target_dir/$target/release/git-throttle
    if readelf --program-headers "$binary" | grep -q INTERP; then
        echo "release.sh: $binary is not static; unset RUSTFLAGS" >&2
        exit 1
    fi
    make_tarball "$binary" "$architecture"
    deb=$(cargo deb --quiet --locked --no-build --no-strip --target "$target" --output "$out/")
    make_rpm "$deb" "$architecture"
done
cd "$out"
sha256sum git-throttle* >SHA256SUMS
echo "The release is in $out."
