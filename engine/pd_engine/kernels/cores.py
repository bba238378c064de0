"""The cgroup's CPU quota, which torch overlooks when it counts cores."""

from collections.abc import Iterator
from pathlib import Path


def quota_cores(root: Path = Path("/")) -> int | None:
    """The whole cores that the tightest quota over this process allows, and at least one.

    It rounds down: threads that overspend a quota are all frozen for the rest of its period.
    """
    limits = []
    for folder in _cgroups(root):
        version_1 = _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        match _read(folder / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                limits.append(max(1, int(quota) // int(period)))
    return min(limits, default=None)


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's CPU cgroups and their ancestors. A container may see only the topmost."""
    for line in _read(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
