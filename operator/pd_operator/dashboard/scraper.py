"""Scrapes the coordinators, often while someone views their cluster and seldom otherwise.

It never stops altogether, because a person who is paged needs the 15 minutes before they arrived.
"""

import asyncio
import time

import aiohttp
from yarl import URL

from pd_admin.fleet import FLEET_PATH, FleetView
from pd_admin.load import add_up
from pd_operator.dashboard import exposition
from pd_operator.dashboard.history import AutoscalingPoint, Scrape
from pd_operator.dashboard.registry import ClusterRecord, ClusterRegistry

VIEWED_INTERVAL_SECONDS = 2
_VIEWED_FOR_SECONDS = 20
_UNVIEWED_CLUSTERS_A_SECOND = 3
_TIMEOUT = aiohttp.ClientTimeout(total=4)
_MAX_BYTES = 8 << 20


def interval_seconds(registry: ClusterRegistry, cluster: ClusterRecord, now: float) -> float:
    if now - cluster.viewed_at < _VIEWED_FOR_SECONDS:
        return VIEWED_INTERVAL_SECONDS
    return min(max(len(registry.clusters) / _UNVIEWED_CLUSTERS_A_SECOND, 10), 60)


class Scraper:
    def __init__(self, registry: ClusterRegistry, session: aiohttp.ClientSession) -> None:
        self._registry = registry
        self._session = session
        self._rounds: dict[ClusterRecord, asyncio.Task[None]] = {}

    async def run(self) -> None:
        try:
            while True:
                for cluster in self._registry.clusters.values():
                    self.refresh(cluster)
                await asyncio.sleep(1)
        finally:
            for task in self._rounds.values():
                task.cancel()

    def refresh(self, cluster: ClusterRecord) -> asyncio.Task[None] | None:
        """Starts scraping the cluster if that is due, and returns the task of any running scrape."""
        now = time.time()
        due = not 0 <= now - cluster.asked_at < interval_seconds(self._registry, cluster, now)
        if due and cluster not in self._rounds:
            cluster.asked_at = now
            task = self._rounds[cluster] = asyncio.create_task(self._round(cluster))
            task.add_done_callback(lambda _: self._rounds.pop(cluster))
        return self._rounds.get(cluster)

    async def get(self, admin_url: str, path: str) -> bytes | None:
        """Returns the body, or None for a 404. It raises `OSError` for any other failure."""
        url = URL(admin_url + path, encoded=True)
        try:
            async with self._session.get(url, timeout=_TIMEOUT, allow_redirects=False) as response:
                if response.status == 404:
                    return None
                body = bytearray()
                async for piece in response.content.iter_any():
                    body += piece
                    if len(body) > _MAX_BYTES:
                        raise OSError(f"{url} sent more than {_MAX_BYTES} bytes")
                if response.status != 200:
                    raise OSError(f"{url} answered {response.status}")
                return bytes(body)
        except aiohttp.ClientError as error:
            raise OSError(str(error)) from None

    async def _round(self, cluster: ClusterRecord) -> None:
        urls = dict(cluster.coordinators)
        answers = dict(zip(urls, await asyncio.gather(*map(self._ask, urls.values())), strict=True))
        cluster.fleets = {name: answer[0] if answer else None for name, answer in answers.items()}
        cluster.history.record(
            cluster.asked_at,
            {name: answer[1] if answer else None for name, answer in answers.items()},
            _autoscaling(cluster),
        )
        if any(answers.values()):
            cluster.heard_at = cluster.asked_at

    async def _ask(self, admin_url: str) -> tuple[FleetView, Scrape] | None:
        try:
            fleet = FleetView.model_validate_json(await self.get(admin_url, FLEET_PATH) or b"")
            page = await self.get(admin_url, "/metrics") or b""
            return fleet, Scrape(fleet.uptime_seconds, exposition.parse(page.decode()))
        except (OSError, ValueError):
            return None


def _autoscaling(cluster: ClusterRecord) -> AutoscalingPoint | None:
    """The attainment comes from the coordinators, because the one in status is refreshed seldom."""
    targets, decided = cluster.spec and cluster.spec.autoscaling, cluster.status.autoscaling
    if not targets or not decided:
        return None
    load = add_up([fleet.load for fleet in cluster.fleets.values() if fleet and fleet.load])
    latencies = targets.time_to_first_token_seconds, targets.inter_token_seconds
    return AutoscalingPoint(
        load.attainment(*latencies) if load else None,
        targets.attainment,
        decided.prefill.desired_replicas,
        decided.decode.desired_replicas,
    )
