#!/bin/sh
# Packs the chart, and the wasm module as an OCI image, ready to push. Usage: dist_deploy.sh BINARY FOLDER
set -eu
binary=$1
root=$(dirname "$0")/..
version=$("$binary" --version | cut -d' ' -f2)
if command -v sha256sum >/dev/null; then sum=sha256sum; else sum="shasum -a 256"; fi

mkdir -p "$2"
PATH="$PATH:$root/.tools/bin" helm package "$root/deploy/helm/podpick" --destination "$2"
"$binary" render module > "$2/podpick.wasm"
python3 "$root/scripts/oci_layout.py" "$2/podpick.wasm" "$version" "$2/podpick-wasm-$version.oci.tar"
cd "$2"
rm podpick.wasm
$sum "podpick-$version.tgz" "podpick-wasm-$version.oci.tar" >> SHA256SUMS
