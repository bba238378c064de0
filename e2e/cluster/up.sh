#!/bin/bash
# Bring up a real Kubernetes in private namespaces with no link to the host's network.
#   [NODES=2] ./up.sh     Run again to add nodes, or to reboot one ended by `down.sh nodeN`.
#   NODES=0 ./up.sh       The control plane alone.
#   IP_FAMILY=6 ./up.sh   A cluster with IPv6 addresses only.
#   ./up.sh --restart-api Kill the API server and start it again.
#   ./up.sh --back-up     Take a snapshot of etcd, to which --restore goes back.
# Boxes: cp (10.200.0.1, owns the bridge) and nodeN (10.200.0.1N, pods 10.244.N.0/24).
set -euo pipefail
source "$(dirname "$0")/lib.sh"
known=("$STATE"/node*) # with no match the pattern itself stays, which counts as 1
NODES=${NODES:-${#known[@]}} # 0 to 9; by default as many as before
if [[ ${IP_FAMILY:-4} == 6 ]]; then
  CP_IP=fd00:200::1 API_URL="https://[fd00:200::1]:6443" LAN_BITS=64 ANY_IP=::
  SERVICE_CIDR=fd00:96::/112 API_SERVICE_IP=fd00:96::1 POD_CIDR=fd00:244::/32
  node_pods() { echo "fd00:244:$1::/64"; }
else
  CP_IP=10.200.0.1 API_URL=https://10.200.0.1:6443 LAN_BITS=24 ANY_IP=0.0.0.0
  SERVICE_CIDR=10.96.0.0/16 API_SERVICE_IP=10.96.0.1 POD_CIDR=10.244.0.0/16
  node_pods() { echo "10.244.$1.0/24"; }
fi
PKI=$STATE/pki

make_cert() { # FILE SUBJECT [SANS]
  [[ -f $PKI/$1.crt ]] && return
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$2" \
    -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -keyout "$PKI/$1.key" -out "$PKI/$1.crt" \
    -addext basicConstraints=critical,CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    ${3:+-addext "subjectAltName=$3"} 2>/dev/null
  cat >"$PKI/$1.kubeconfig" <<END
apiVersion: v1
kind: Config
clusters: [{name: local, cluster: {server: "$API_URL", certificate-authority: $PKI/ca.crt}}]
users: [{name: $1, user: {client-certificate: $PKI/$1.crt, client-key: $PKI/$1.key}}]
contexts: [{name: local, context: {cluster: local, user: $1}}]
current-context: local
END
}

make_pki() {
  [[ -f $PKI/ca.crt ]] || {
    mkdir -p -m 700 "$PKI"
    openssl genrsa -out "$PKI/sa.key" 2048
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=local-ca \
      -addext keyUsage=critical,keyCertSign -keyout "$PKI/ca.key" -out "$PKI/ca.crt" 2>/dev/null
  }
  make_cert admin /O=system:masters/CN=admin
  make_cert apiserver /O=system:masters/CN=apiserver \
    "IP:$CP_IP,IP:$API_SERVICE_IP,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  local name
  for name in controller-manager scheduler proxy; do make_cert "$name" "/CN=system:kube-$name"; done
}

make_cgroup() { # DIR. A new v1 cpuset has no CPUs and takes no process until it is filled in.
  [[ -d $1 ]] && return
  mkdir "$1"
  if [[ -f $1/cpuset.cpus ]]; then
    cat "$1/../cpuset.cpus" >"$1/cpuset.cpus"
    cat "$1/../cpuset.mems" >"$1/cpuset.mems"
  fi
}

make_cgroups() { # NAME. Nested below the caller's own cgroups, so their limits still apply.
  local c dir
  [[ -f $STATE/cgroups ]] || for c in "${CONTROLLERS[@]}"; do
    dir=$(awk -F: -v c="$c" '$2 == c {print $3}' /proc/self/cgroup)
    echo "/sys/fs/cgroup/${c#name=}${dir%/}/$CGROUP"
  done >"$STATE/cgroups"
  while read -r dir; do make_cgroup "$dir"; make_cgroup "$dir/$1"; done <"$STATE/cgroups"
  # On a busy host, the whole cluster would otherwise get the CPU time of one process.
  echo 6144 >"$(head -n 1 "$STATE/cgroups")/cpu.shares"
}

box_init() { # NAME. Runs as pid 1 of the new namespaces.
  local dir=$STATE/$1 c setting
  hostname "$1"
  ip link set lo up
  mount -t tmpfs tmpfs /run
  mount --bind "$dir/lib" /var/lib
  mount --bind "$dir/log" /var/log
  mount -t sysfs sysfs /sys
  mount -o remount,bind,ro /sys
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for c in "${CONTROLLERS[@]}"; do
    mkdir "/sys/fs/cgroup/${c#name=}"
    mount -t cgroup -o "${c/name=/none,name=}" cgroup "/sys/fs/cgroup/${c#name=}"
  done
  # /proc/sys is read-only but for net/, which is this namespace's own. Kubelet reads
  # the machine-wide values it insists on from plain files.
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,ro /proc/sys
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"/run/${setting//[\/=]/_}"
    mount --bind "/run/${setting//[\/=]/_}" "/proc/sys/${setting%=*}"
  done
  echo 1 >/proc/sys/net/ipv4/ip_forward
  if [[ ${IP_FAMILY:-4} == 6 ]]; then
    echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
    echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad # or nothing could bind a new address at once
  fi
  mount --make-rshared / # kubelet needs it; unshare has already cut us off from the host's mounts
  touch "$dir/booted"
  exec catatonit -P
}

box_start() { # NAME
  local dir=$STATE/$1 parent pid
  mkdir -p "$dir"/{lib,log}
  rm -f "$dir/booted"
  make_cgroups "$1"
  (join_cgroups "$1"
   exec setsid unshare --mount --net --pid --uts --ipc --cgroup --fork --mount-proc \
     "$HERE/up.sh" --box-init "$1") </dev/null &>"$dir/log/init.log" &
  parent=$!
  wait_for 60 test -f "$dir/booted"
  pid=$(pgrep -P "$parent")
  echo "$pid $(start_time "$pid")" >"$dir/init"
}

daemon() { # BOX COMMAND...
  box_run "$1" setsid -f "${@:2}" </dev/null &>>"$STATE/$1/log/$2.log"
}

start_api_server() {
  daemon cp kube-apiserver --etcd-servers http://127.0.0.1:2379 \
    --advertise-address $CP_IP --bind-address $CP_IP --service-cluster-ip-range $SERVICE_CIDR \
    --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction \
    --client-ca-file "$PKI/ca.crt" \
    --tls-cert-file "$PKI/apiserver.crt" --tls-private-key-file "$PKI/apiserver.key" \
    --kubelet-client-certificate "$PKI/apiserver.crt" --kubelet-client-key "$PKI/apiserver.key" \
    --kubelet-certificate-authority "$PKI/ca.crt" --kubelet-preferred-address-types InternalIP \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file "$PKI/sa.key" --service-account-signing-key-file "$PKI/sa.key" \
    --enable-aggregator-routing --feature-gates SizeBasedListCostEstimate=false # log spam on old etcd
  wait_for 300 net_run kubectl get --raw /readyz
  log "API server ready"
}

start_etcd() { # Its data is in memory, or writing image layers would stall each of its commits.
  daemon cp etcd --data-dir /run/etcd --logger zap \
    --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
}

kill_daemon() { # NAME
  local pid
  pid=$(box_run cp pgrep -x "$1") # the box sees only its own processes
  box_run cp sh -c "kill -KILL $pid"
  wait_for 30 box_run cp test ! -e "/proc/$pid"
}

restore_etcd() { # The controllers and kubelets keep their newer caches, and are of little use after.
  kill_daemon kube-apiserver
  kill_daemon etcd
  box_run cp sh -ec 'rm -r /run/etcd; etcdctl snapshot restore /run/backup --data-dir /run/etcd'
  start_etcd
  start_api_server
}

start_control_plane() {
  box_start cp
  box_run cp sh -ec "ip link add br0 type bridge; ip link set br0 address 02:00:00:00:00:01
    ip addr add $CP_IP/$LAN_BITS dev br0; ip link set br0 up
    echo 0 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables >/dev/null"
  start_etcd
  start_api_server
  daemon cp kube-controller-manager --kubeconfig "$PKI/controller-manager.kubeconfig" \
    --leader-elect=false --secure-port 0 --use-service-account-credentials \
    --service-account-private-key-file "$PKI/sa.key" --root-ca-file "$PKI/ca.crt" \
    --kube-api-qps 200 --kube-api-burst 400 --pvclaimbinder-sync-period 2s \
    --flex-volume-plugin-dir /var/lib/flexvolume \
    --node-monitor-grace-period 120s # or a restart of the API server could make nodes look dead
  daemon cp kube-scheduler --kubeconfig "$PKI/scheduler.kubeconfig" --leader-elect=false --secure-port 0
  cat >"$STATE/cp/Corefile" <<END
.:53 {
  bind $CP_IP
  errors
  kubernetes cluster.local in-addr.arpa ip6.arpa {
    kubeconfig $PKI/admin.kubeconfig local
    pods insecure
  }
}
END
  daemon cp coredns -conf "$STATE/cp/Corefile"
}

write_node_config() { # N
  local name=node$1 dir=$STATE/node$1
  mkdir -p "$dir/cni"
  cat >"$dir/cni/10-bridge.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "ipMasq": false,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "$(node_pods "$1")"}]]}}]}
END
  cat >"$dir/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  restrict_oom_score_adj = true # root has no CAP_SYS_RESOURCE here
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "$ROOT/env/lib/cni"
  conf_dir = "$dir/cni"
END
  cat >"$dir/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $PKI/ca.crt}}
tlsCertFile: $PKI/$name.crt
tlsPrivateKeyFile: $PKI/$name.key
cgroupDriver: cgroupfs
failCgroupV1: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
makeIPTablesUtilChains: false
clusterDNS: ["$CP_IP"]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/flexvolume
evictionHard: {memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
nodeLeaseDurationSeconds: 20
END
  cat >"$dir/kube-proxy.yaml" <<END
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
clientConnection: {kubeconfig: $PKI/proxy.kubeconfig}
bindAddress: "$ANY_IP"
clusterCIDR: "$POD_CIDR"
oomScoreAdj: 0
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
END
}

start_node() { # N
  local name=node$1 ip=$CP_IP$1 dir=$STATE/node$1 n
  make_cert "$name" "/O=system:nodes/CN=system:node:$name" "IP:$ip,DNS:$name"
  write_node_config "$1"
  box_start "$name"
  net_run ip link del "$name" 2>/dev/null || true
  net_run ip link add "$name" type veth peer name eth0 address "02:00:00:00:00:1$1" netns "$(box_pid "$name")"
  net_run ip link set "$name" master br0 up
  net_run ip route replace "$(node_pods "$1")" via "$ip"
  net_run ip route replace $SERVICE_CIDR via ${CP_IP}1 # lets tests in cp's network use ClusterIPs
  # No default route anywhere. The Service route only has to exist: kube-proxy rewrites first.
  box_run "$name" sh -ec "ip addr add $ip/$LAN_BITS dev eth0; ip link set eth0 up
    ip route add $SERVICE_CIDR dev eth0"
  for n in {1..9}; do
    ((n == $1)) || echo "route add $(node_pods "$n") via $CP_IP$n"
  done | box_run "$name" ip -batch -
  daemon "$name" containerd --config "$dir/containerd.toml"
  wait_for 120 box_run "$name" ctr version
  import_images "$name"
  daemon "$name" kubelet --config "$dir/kubelet.yaml" --kubeconfig "$PKI/$name.kubeconfig" --node-ip "$ip"
  daemon "$name" kube-proxy --config "$dir/kube-proxy.yaml"
}

make_pause_image() {
  [[ -f $STATE/images/pause.tar ]] && return
  install -D "$ROOT/debroot/usr/bin/catatonit" "$STATE/pause/pause" # statically linked
  mkdir -p "$STATE/images"
  python3 "$HERE/mkimage.py" "$STATE/pause" localhost/pause:1 "$STATE/images/pause.tar" /pause -P
}

node_ready() { # NAME: Ready, and rid of its not-ready and unreachable taints
  net_run kubectl get node "$1" -o json | jq -e '
    any(.status.conditions[]; .type == "Ready" and .status == "True")
    and all(.spec.taints[]?; .key | test("not-ready|unreachable") | not)'
}

main() {
  mkdir -p "$STATE"
  make_pause_image
  make_pki
  box_pid cp >/dev/null || start_control_plane
  local n
  for n in $(seq "$NODES"); do box_pid "node$n" >/dev/null || start_node "$n"; done
  wait_for 300 net_run kubectl get serviceaccount default
  log "controllers running"
  for n in $(seq "$NODES"); do wait_for 300 node_ready "node$n"; done
  log "ready; try: $HERE/in.sh kubectl get nodes"
}

case ${1:-} in
  --box-init) box_init "$2" ;;
  --restart-api) kill_daemon kube-apiserver; start_api_server ;;
  --back-up) box_run cp etcdctl snapshot save /run/backup ;;
  --restore) restore_etcd ;;
  *) main ;;
esac
