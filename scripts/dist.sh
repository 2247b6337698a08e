#!/bin/sh
# Packs a built podpick into an archive with checksums. Usage: dist.sh BINARY FOLDER
set -eu
binary=$1
root=$(dirname "$0")/..
name=podpick-$("$binary" --version | cut -d' ' -f2)-$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m)
if command -v sha256sum >/dev/null; then sum=sha256sum; else sum="shasum -a 256"; fi

rm -rf "${2:?}/$name"
mkdir -p "$2/$name"
cp -R "$binary" "$root/README.md" "$root/CHANGELOG.md" "$root/LICENSE" "$root/envoy.yaml" "$root/docs" "$root/deploy" "$root/schemas" "$2/$name"
"$binary" render module > "$2/$name/podpick.wasm"
"$binary" render module --module native > "$2/$name/libpodpick.so"
cd "$2"
(cd "$name" && $sum podpick podpick.wasm libpodpick.so > SHA256SUMS)
tar -czf "$name.tar.gz" "$name"
rm -r "$name"
$sum "$name.tar.gz" > SHA256SUMS
echo "$2/$name.tar.gz"
