#!/bin/sh
# Packs a built podpick as a wheel and as a Debian package. Usage: dist_packages.sh BINARY FOLDER
set -eu
binary=$(realpath "$1")
mkdir -p "$2"
out=$(realpath "$2")
root=$(realpath "$(dirname "$0")/..")
tools=$root/.tools/bin
version=$("$binary" --version | cut -d' ' -f2)
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
umask 022

# auditwheel fails if the binary needs a newer glibc than Ubuntu 22.04's, or a library that a machine may lack.
platform=manylinux_2_35_$(uname -m)
cd "$work"
cp "$binary" "$root/deploy/wheel/pyproject.toml" "$root/LICENSE" .
export PYTHONPATH="$tools/hatchling-package:$tools/wheel-package:$tools/auditwheel-package"
PODPICK_VERSION=$version python3 -m hatchling build --target wheel --directory plain
python3 -m wheel tags --remove --python-tag py3 --platform-tag "linux_$(uname -m)" plain/*.whl
PATH="$tools:$PATH" python3 -m auditwheel repair --only-plat --plat "$platform" --wheel-dir "$out" plain/*.whl

debian=$root/deploy/debian
architecture=$(dpkg --print-architecture)
mkdir deb
cd deb
install -D "$binary" usr/bin/podpick
install -D -m 644 "$debian/podpick.service" lib/systemd/system/podpick.service
install -D -m 644 "$debian/sysusers.conf" usr/lib/sysusers.d/podpick.conf
install -D -m 644 "$debian/podpick.yaml" etc/podpick/podpick.yaml
install -D -m 644 "$root/LICENSE" usr/share/doc/podpick/copyright
cp -R "$root/README.md" "$root/CHANGELOG.md" "$root/docs" usr/share/doc/podpick
for completions in bash:bash-completion/completions/podpick zsh:zsh/vendor-completions/_podpick fish:fish/vendor_completions.d/podpick.fish; do
  "$binary" render completions "${completions%%:*}" | install -D -m 644 /dev/stdin "usr/share/${completions#*:}"
done
install -D -t DEBIAN "$debian/postinst" "$debian/prerm"
echo /etc/podpick/podpick.yaml > DEBIAN/conffiles
{ cat "$debian/control"; echo "Version: $version"; echo "Architecture: $architecture"; } > DEBIAN/control
dpkg-deb --root-owner-group -Zgzip --build . "$out"

cd "$out"
sha256sum "podpick-$version-py3-none-$platform.whl" "podpick_${version}_$architecture.deb" >> SHA256SUMS
