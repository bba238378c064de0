#!/usr/bin/env python3
"""mkimage.py ROOTFS NAME:TAG OUT.tar [ENTRYPOINT...]: a one-layer image archive, with no builder."""

import hashlib
import io
import json
import platform
import sys
import tarfile

CREATED = "2020-01-01T00:00:00Z"

rootfs, name, out, *entrypoint = sys.argv[1:]
buffer = io.BytesIO()
with tarfile.open(fileobj=buffer, mode="w") as tar:
    tar.add(rootfs, arcname=".")
layer = buffer.getvalue()
config = {
    "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
    "os": "linux",
    "created": CREATED,
    "history": [{"created": CREATED, "created_by": "mkimage.py"}],  # buildah's layer cache needs it
    "config": {
        "Entrypoint": entrypoint,
        "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
    },
    "rootfs": {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]},
}
manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
files = {
    "layer.tar": layer,
    "config.json": json.dumps(config).encode(),
    "manifest.json": json.dumps(manifest).encode(),
}
with tarfile.open(out, "w") as tar:
    for path, data in files.items():
        info = tarfile.TarInfo(path)
        info.size = len(data)
        tar.addfile(info, io.BytesIO(data))
