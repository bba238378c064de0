#!/bin/bash
# buildah with its storage under $ROOT and a private /run and /var/lib.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
mkdir -p "$ROOT"/build/{lib,run}
echo "engine.helper_binaries_dir = ['$ROOT/debroot/usr/lib/podman']" >"$ROOT/build/containers.conf" # netavark
install -D -m 644 "$ROOT/env-build/etc/containers/policy.json" "$ROOT/build/home/.config/containers/policy.json"
export HOME=$ROOT/build/home CONTAINERS_CONF=$ROOT/build/containers.conf
export PATH=$ROOT/env-build/bin:$PATH BUILDAH_ISOLATION=${BUILDAH_ISOLATION:-chroot}
exec unshare --mount sh -ec 'mount --bind "$0/lib" /var/lib; mount -t tmpfs tmpfs /run; exec "$@"' "$ROOT/build" \
  buildah --root "$ROOT/build/storage" --runroot "$ROOT/build/run" --storage-driver overlay "$@"
