#!/bin/bash
# Unpack every tool under $ROOT. A folder counts only once its stamp names the packages asked for,
# so an interrupted or older installation is made again.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
cd "$ROOT"

stamped() { [[ -f $1/stamp && $(<"$1/stamp") == "$ROOT ${*:2}" ]]; } # FOLDER PACKAGE...
stamp() { echo "$ROOT ${*:2}" >"$1/stamp"; }

conda_packages() { # FOLDER PACKAGE...
  stamped "$@" && return
  rm -rf "$1"
  micromamba create -y -q -p "$ROOT/$1" -c conda-forge "${@:2}"
  stamp "$@"
}

debian_packages() { # FOLDER PACKAGE...
  stamped "$@" && return
  rm -rf "$1" debs
  mkdir debs
  apt-get update -qq || log "some package lists did not update"
  (cd debs && apt-get download -qq -o APT::Sandbox::User=root "${@:2}")
  for deb in debs/*.deb; do dpkg -x "$deb" "$1"; done
  rm -r debs
  stamp "$@"
}

# The only system-wide change, and only on a Debian that lacks them.
if ! hash ip openssl pgrep wget perl 2>/dev/null; then
  apt-get update -qq
  apt-get install -qqy --no-install-recommends iproute2 openssl procps wget perl
fi
conda_packages env kubernetes-{server,node,client}=1.34.3 kubernetes-helm=4.2.0 etcd=3.4.16 \
  cni-plugins=1.3.0 coredns=1.8.4 runc=1.4.1 jq
conda_packages env-build buildah=1.43.0
debian_packages debroot containerd catatonit debootstrap netavark \
  nftables libnftables1 libnftnl11 libjansson4 libedit2 libmnl0 libxtables12

mkdir -p bin
ln -sf "$ROOT"/env/bin/{kube*,etcd*,helm,coredns,runc,jq} \
  "$ROOT"/debroot/usr/bin/{containerd,containerd-shim-runc-v2,ctr,catatonit} bin/
cat >bin/nft.new <<END
#!/bin/sh
LD_LIBRARY_PATH=$ROOT/debroot/usr/lib/$(uname -m)-linux-gnu exec $ROOT/debroot/usr/sbin/nft "\$@"
END
chmod +x bin/nft.new
mv bin/nft.new bin/nft
