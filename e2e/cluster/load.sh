#!/bin/bash
# Load what build.sh has exported on every running node. up.sh does so for a node that it boots.
set -euo pipefail
source "$(dirname "$0")/lib.sh"
loading=()
for dir in "$STATE"/node*; do
  if box_pid "${dir##*/}" >/dev/null; then
    import_images "${dir##*/}" &
    loading+=($!)
  fi
done
for pid in "${loading[@]}"; do wait "$pid"; done
log "images loaded"
