# shellcheck shell=bash
# Shared by the scripts in this folder.
#
# A "box" is one make-believe machine: its own pid, mount, net, uts, ipc and cgroup
# namespaces, held open by a tiny init. Killing that init ends everything in the box.
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
ROOT=${CLUSTER_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/pdcluster-k8s} # tools, images and state
mkdir -p "$ROOT"
STATE=$ROOT/state
CGROUP=pdcluster-k8s-$(cksum <<<"$ROOT" | cut -d" " -f1) # so that clusters in two homes can coexist
CONTROLLERS=(cpu cpuacct cpuset memory devices freezer blkio pids name=systemd) # cgroup v1; kubelet wants all of these
export PATH=$ROOT/bin:$PATH KUBECONFIG=$STATE/pki/admin.kubeconfig KUBECACHEDIR=$STATE/kubecache
export HELM_CACHE_HOME=$STATE/helm HELM_CONFIG_HOME=$STATE/helm HELM_DATA_HOME=$STATE/helm

log() { printf '[%3ds] %s\n' "$SECONDS" "$*" >&2; }

wait_for() { # SECONDS COMMAND...
  local deadline=$((SECONDS + $1)); shift
  until "$@" &>/dev/null; do
    ((SECONDS < deadline)) || { log "timed out: $*"; return 1; }
    sleep 0.25
  done
}

start_time() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | cut -d' ' -f20; }

box_pid() { # NAME: print its init's pid; fail if it is gone or the pid was reused
  local pid started
  [[ -f $STATE/$1/init ]] && read -r pid started <"$STATE/$1/init" || return 1
  [[ $(start_time "$pid") == "$started" ]] && echo "$pid"
}

join_cgroups() { # NAME: move the current (sub)shell into the box's cgroups
  local dir
  while read -r dir; do echo "$BASHPID" >"$dir/$1/cgroup.procs"; done <"$STATE/cgroups"
}

box_run() ( # NAME COMMAND...: run in all of the box's namespaces
  pid=$(box_pid "$1") || { log "$1 is not running"; exit 1; }
  join_cgroups "$1"; shift
  exec nsenter -t "$pid" -m -n -p -u -i -C --wd="$ROOT" "$@"
)

net_run() { # COMMAND...: run with the control plane's network only (kubectl, helm, tests)
  local pid
  pid=$(box_pid cp) || { log "the cluster is not running"; return 1; }
  nsenter -t "$pid" -n "$@"
}

box_kill() { # NAME
  local pid
  pid=$(box_pid "$1") || return 0
  kill -KILL "$pid"
  wait_for 30 test ! -e "/proc/$pid"
}

import_images() { # NODE. A rebooted node still has what it had loaded.
  local archive loaded
  for archive in "$STATE"/images/*.tar; do
    loaded=$STATE/$1/${archive##*/}.loaded
    [[ $archive -nt $loaded ]] || continue
    box_run "$1" ctr -n k8s.io images import "$archive" >/dev/null
    touch "$loaded"
  done
}
