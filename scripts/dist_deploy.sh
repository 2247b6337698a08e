#!/bin/sh
# Packs the chart, the controller's image and the wasm module's image, ready to push. Usage: dist_deploy.sh BINARY FOLDER
set -eu
binary=$(realpath "$1")
mkdir -p "$2"
out=$(realpath "$2")
root=$(realpath "$(dirname "$0")/..")
PATH=$PATH:$root/.tools/bin
version=$("$binary" --version | cut -d' ' -f2)
architecture=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"
umask 022

# Without times or owners, the same files give the same bytes.
pack() {
  tar --create --sort=name --format=ustar --mtime=@0 --owner=0 --group=0 --numeric-owner --transform 's,^\./,,' "$@"
}

# Makes an OCI archive of the folder NAME. Usage: image NAME SETTINGS
image() {
  (cd "$1" && pack ./*) > layer.tar
  layers="{\"type\": \"layers\", \"diff_ids\": [\"sha256:$(sha256sum layer.tar | cut -d' ' -f1)\"]}"
  echo "{\"architecture\": \"$architecture\", \"os\": \"linux\", \"config\": $2, \"rootfs\": $layers}" > config.json
  gzip --no-name --force layer.tar
  oras push --oci-layout "$1.oci:$version" --annotation org.opencontainers.image.created=1970-01-01T00:00:00Z \
    --config config.json:application/vnd.oci.image.config.v1+json layer.tar.gz:application/vnd.oci.image.layer.v1.tar+gzip > /dev/null
  (cd "$1.oci" && pack --mode=u=rwX,go=rX blobs index.json oci-layout) > "$out/$1-$version.oci.tar"
  echo "$1-$version.oci.tar has the digest $(oras resolve --oci-layout "$1.oci:$version")"
}

install -D "$binary" podpick/usr/local/bin/podpick
for library in $(ldd "$binary" | grep -o '/[^ ]*'); do
  install -D "$library" "podpick$library"
done
# Mozilla's list, and not this machine's, which may trust an authority of its own.
install -D -m 644 "$root/.tools/bin/certifi-package/certifi/cacert.pem" podpick/etc/ssl/certs/ca-certificates.crt
install -D -m 644 "$root/LICENSE" podpick/usr/share/doc/podpick/copyright
echo 'podpick:x:65532:65532::/:' > podpick/etc/passwd
image podpick '{"User": "65532:65532", "Entrypoint": ["podpick"], "Env": ["PATH=/usr/local/bin"]}'

# Istio and Envoy Gateway look for a file of this name.
mkdir podpick-wasm
"$binary" render module > podpick-wasm/plugin.wasm
image podpick-wasm '{}'

helm package "$root/deploy/helm/podpick" --destination "$out"
cd "$out"
sha256sum "podpick-$version.tgz" "podpick-$version.oci.tar" "podpick-wasm-$version.oci.tar" >> SHA256SUMS
