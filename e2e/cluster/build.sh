#!/bin/bash
# ./build.sh CONTEXT TARGET localhost/NAME:TAG [BUILDAH FLAGS...]
# Build one target of CONTEXT/Dockerfile, and export it for load.sh. No registry is needed: BASE is
# a minimal Debian made by debootstrap, as the official image is.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
context=$1 target=$2 tag=$3
base=localhost/debian:bookworm
archive=$STATE/images/${tag//[\/:]/_}.tar

make_base() {
  local rootfs=$ROOT/rootfs
  rm -rf --one-file-system "$rootfs"
  DEBOOTSTRAP_DIR=$ROOT/debroot/usr/share/debootstrap unshare --mount \
    "$ROOT/debroot/usr/sbin/debootstrap" --variant=minbase bookworm "$rootfs" >/dev/null
  rm -rf "$rootfs"/var/cache/apt/archives/*.deb "$rootfs"/var/lib/apt/lists/*_* \
    "$rootfs"/usr/share/{doc,locale}/*
  python3 "$HERE/mkimage.py" "$rootfs" $base "$ROOT/base.tar"
  "$HERE/buildah.sh" pull --quiet "docker-archive:$ROOT/base.tar"
  rm -rf --one-file-system "$rootfs" "$ROOT/base.tar"
}

"$HERE/buildah.sh" inspect --type image $base &>/dev/null || make_base
# pip trusts what the host trusts, which matters behind a proxy that signs for PyPI.
"$HERE/buildah.sh" bud --layers --pull=never --network host \
  --volume /etc/ssl/certs/ca-certificates.crt:/run/host-ca.crt:ro --build-arg PIP_CERT=/run/host-ca.crt \
  --ulimit "nofile=$(ulimit -Hn)" --ulimit "nproc=$(ulimit -Hu)" \
  --build-arg BASE=$base --target "$target" --tag "$tag" "${@:4}" "$context"
mkdir -p "$STATE/images"
rm -f "$archive" "$archive.part"
"$HERE/buildah.sh" push --quiet "$tag" "docker-archive:$archive.part:$tag"
mv "$archive.part" "$archive"
log "built $tag"
