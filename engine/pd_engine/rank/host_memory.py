"""The host memory that a pod may use, and what its processes hold.

The kernel grants any allocation, and kills a process only once the pod has touched too much. A
cache is touched as it fills, so a pod that does not add up its needs at start dies later under load.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from pd_engine.protocol.errors import Cause, FatalError


def memory_limit(root: Path = Path("/")) -> int:
    """The lowest limit of this process's cgroup and those above it, or else all that the host has."""
    limits = [psutil.virtual_memory().total]
    for path in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files(root: Path) -> list[Path]:
    """A container may see only its own cgroup, at the top, so some of these do not exist."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    files = []
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers:
            top, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            top, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        files += [top / group / name for group in (own, *own.parents)]
    return files


def held_by_rank() -> int:
    return _held(psutil.Process())


def held_by_parent() -> int:
    """A pod's ranks are the children of its one other process, which in the first pod is the leader."""
    parent = psutil.Process().parent()
    return _held(parent) if parent else 0


def _held(process: psutil.Process) -> int:
    """Without the pages of files, such as torch's libraries, which the kernel can drop."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def require_memory(needed: int, limit: int, what: str, hint: str) -> None:
    if needed > limit:
        message = f"{what} need {in_units(needed)}, and the pod may use {in_units(limit)}; {hint}"
        raise FatalError(Cause.OUT_OF_MEMORY, message)


def in_units(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 10 * 2**30 else f"{size / 2**20:.0f} MiB"


@dataclass(frozen=True)
class PodMemory:
    """Of all of a pod's processes together, once its ranks have loaded their weights."""

    limit: int
    held: int
    """The weights, if they are in host memory, and all that the processes hold beside them."""
    reserved: int
    """For the largest steps."""
    block_bytes: int
    """Of the parts of one KV block that the pod's ranks hold."""

    @property
    def spare_blocks(self) -> int:
        return max(0, self.limit - self.held - self.reserved) // self.block_bytes

    def require_room(self, blocks: int, block_size: int, hint: str) -> None:
        kv = blocks * self.block_bytes
        what = (
            f"the KV of {blocks * block_size} tokens ({in_units(kv)}), the loaded processes "
            f"({in_units(self.held)}) and the largest step ({in_units(self.reserved)})"
        )
        fit = (self.spare_blocks - 1) * block_size  # A full context takes one block more.
        advice = f"about {fit} tokens fit, so {hint}" if fit > 0 else "no cache fits, so add memory"
        require_memory(kv + self.held + self.reserved, self.limit, what, advice)
