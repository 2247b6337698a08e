#!/bin/sh
# Pushes the images and the chart that dist_deploy.sh has packed. Usage: push.sh FOLDER REGISTRY
# With PLAIN_HTTP=true, it speaks no TLS.
set -eu
folder=$1
registry=${2:?name the registry, as in: make push REGISTRY=registry.example/llm}
root=$(dirname "$0")/..
PATH=$PATH:$root/.tools/bin
version=$(sed -n 's/^version: //p' "$root/deploy/helm/podpick/Chart.yaml")
plain=${PLAIN_HTTP:-false}

for image in podpick podpick-wasm; do
  oras cp --no-tty --to-plain-http="$plain" --from-oci-layout "$folder/$image-$version.oci.tar:$version" "$registry/$image:$version"
done
helm push --plain-http="$plain" "$folder/podpick-$version.tgz" "oci://$registry/charts"
