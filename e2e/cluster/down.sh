#!/bin/bash
# ./down.sh          end the cluster and remove its state and cgroups (tools and build layers stay)
# ./down.sh nodeN    pull one node's power; up.sh boots it again
set -euo pipefail
source "$(dirname "$0")/lib.sh"
shopt -s nullglob

remove_cgroups() { # [BOX]
  local dir
  [[ -f $STATE/cgroups ]] || return 0
  while read -r dir; do
    [[ ! -d $dir/${1:-} ]] || wait_for 20 find "$dir/${1:-}" -depth -type d -delete
  done <"$STATE/cgroups"
}

if (($#)); then
  box_pid "$1" >/dev/null || { log "$1 is not running"; exit 0; }
  net_run ip link set "$1" down 2>/dev/null || true # first, or the dying processes would reset their connections
  box_kill "$1"
  remove_cgroups "$1" # those of dead pods slow the next kubelet's start
  exit
fi

for init in "$STATE"/*/init; do box_kill "$(basename "$(dirname "$init")")"; done
remove_cgroups
rm -rf --one-file-system "$STATE" # mounts and links ended with their namespaces
log "down"
