#!/usr/bin/env python3
"""Packs the wasm module as an OCI image layout, in the form that Istio and Envoy Gateway pull."""

import argparse
import gzip
import hashlib
import io
import json
import tarfile
from pathlib import Path

MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def tar(files: dict[str, bytes]) -> bytes:
    """An archive without times or owners, so that the same files give the same digest."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as writer:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            writer.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path)
    parser.add_argument("tag")
    parser.add_argument("archive", type=Path)
    args = parser.parse_args()
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def add_blob(media_type: str, content: bytes) -> dict[str, object]:
        files["blobs/" + digest(content).replace(":", "/")] = content
        return {"mediaType": media_type, "digest": digest(content), "size": len(content)}

    layer = tar({"plugin.wasm": args.module.read_bytes()})
    rootfs = {"type": "layers", "diff_ids": [digest(layer)]}
    config = json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs}).encode()
    compressed = gzip.compress(layer, mtime=0)
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": add_blob("application/vnd.oci.image.config.v1+json", config),
        "layers": [add_blob("application/vnd.oci.image.layer.v1.tar+gzip", compressed)],
    }
    image = add_blob(MANIFEST, json.dumps(manifest).encode())
    image["annotations"] = {"org.opencontainers.image.ref.name": args.tag}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [image]}).encode()
    args.archive.write_bytes(tar(files))
    print(f"{args.archive} has the digest {image['digest']}")


if __name__ == "__main__":
    main()
