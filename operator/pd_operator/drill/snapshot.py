"""Reads every coordinator's view of the fleet at one moment, and waits for that view to change."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pd_admin.fleet import FLEET_PATH, FleetView, WorkerView
from pd_operator.loadgen.client import Client
from pd_operator.loadgen.errors import RunError

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Snapshot:
    fleets: list[FleetView]
    """Each coordinator's `/admin/fleet`."""

    def ready(self, role: str | None = None) -> list[WorkerView]:
        """The workers that every coordinator would use, the busiest first."""
        entries = [entry for entry in self._entries() if entry.state == "Ready"]
        votes = Counter(entry.incarnation for entry in entries)
        busiest: dict[str, WorkerView] = {}
        for entry in sorted(entries, key=lambda entry: -entry.routes):
            if votes[entry.incarnation] == len(self.fleets) and role in (None, entry.role):
                busiest.setdefault(entry.incarnation, entry)
        return list(busiest.values())

    def gave_up_on(self, worker: WorkerView) -> bool:
        """Whether no coordinator would still use it."""
        return not any(
            entry.incarnation == worker.incarnation and entry.state == "Ready"
            for entry in self._entries()
        )

    @property
    def routes(self) -> int:
        return sum(entry.routes for entry in self._entries())

    @property
    def busy_blocks(self) -> int:
        """The number of device and host blocks, on workers that are not lost, that are neither free
        nor cached."""
        by_worker = {
            entry.incarnation: sum(
                tier.total - tier.free - tier.cached for tier in (entry.blocks, entry.host_blocks)
            )
            for entry in self._entries()
            if entry.state != "Lost"
        }
        return sum(by_worker.values())

    @property
    def idle(self) -> bool:
        return not self.routes and not self.busy_blocks

    def _entries(self) -> list[WorkerView]:
        return [entry for fleet in self.fleets for entry in fleet.workers]


async def take(admins: Sequence[Client]) -> Snapshot:
    """Raises `RunError` if a coordinator does not answer."""
    return Snapshot(await asyncio.gather(*map(_fleet_view, admins)))


async def _fleet_view(admin: Client) -> FleetView:
    try:
        return FleetView.model_validate(await admin.call(FLEET_PATH))
    except ValueError:
        raise RunError(f"{admin.url} is not a coordinator's admin port") from None


async def wait_for(
    admins: Sequence[Client], condition: Callable[[Snapshot], object], seconds: float
) -> Snapshot | None:
    """The first snapshot that meets the condition, or None if none does in time."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            snapshot = await take(admins)
        except RunError:
            snapshot = None  # A coordinator may be restarting.
        if snapshot and condition(snapshot):
            return snapshot
        await asyncio.sleep(_POLL_SECONDS)
    return None
