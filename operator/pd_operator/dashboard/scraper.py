"""Scrapes the coordinators, often while someone views their cluster and seldom otherwise.

It never stops altogether, because a person who is paged needs the 15 minutes before they arrived.
The list of clusters needs fresh evidence of all of them, and gets it without their metrics.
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
from pd_operator.presentation.health import Evidence

VIEWED_INTERVAL_SECONDS = 2
LISTED_INTERVAL_SECONDS = 5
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
        scrapes = not 0 <= now - cluster.scraped_at < interval_seconds(self._registry, cluster, now)
        is_listed = now - self._registry.listed_at < _VIEWED_FOR_SECONDS
        asks = is_listed and now - cluster.asked_at >= LISTED_INTERVAL_SECONDS
        if (scrapes or asks) and cluster not in self._rounds:
            cluster.asked_at, cluster.scraped_at = now, now if scrapes else cluster.scraped_at
            task = self._rounds[cluster] = asyncio.create_task(self._round(cluster, scrapes))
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

    async def _round(self, cluster: ClusterRecord, scrapes: bool) -> None:
        urls, status, passing = dict(cluster.coordinators), cluster.status, cluster.passing
        fleets = await asyncio.gather(*map(self._fleet, urls.values()))
        cluster.gathered = Evidence(status, dict(zip(urls, fleets, strict=True)), passing=passing)
        cluster.gathered_at = cluster.asked_at
        if any(fleets):
            cluster.heard_at = cluster.asked_at
        if scrapes:
            pages = await asyncio.gather(*map(self._metrics, urls.values(), fleets))
            scraped = dict(zip(urls, pages, strict=True))
            cluster.history.record(cluster.asked_at, scraped, _autoscaling(cluster, fleets))

    async def _fleet(self, admin_url: str) -> FleetView | None:
        try:
            return FleetView.model_validate_json(await self.get(admin_url, FLEET_PATH) or b"")
        except (OSError, ValueError):
            return None

    async def _metrics(self, admin_url: str, fleet: FleetView | None) -> Scrape | None:
        if fleet is None:
            return None
        try:
            page = await self.get(admin_url, "/metrics") or b""
            return Scrape(fleet.uptime_seconds, exposition.parse(page.decode()))
        except (OSError, ValueError):
            return None


def _autoscaling(cluster: ClusterRecord, fleets: list[FleetView | None]) -> AutoscalingPoint | None:
    """The attainment comes from the coordinators, because the one in status is refreshed seldom."""
    targets, decided = cluster.spec and cluster.spec.autoscaling, cluster.status.autoscaling
    if not targets or not decided:
        return None
    load = add_up([fleet.load for fleet in fleets if fleet and fleet.load])
    latencies = targets.time_to_first_token_seconds, targets.inter_token_seconds
    return AutoscalingPoint(
        load.attainment(*latencies) if load else None,
        targets.attainment,
        decided.prefill.desired_replicas,
        decided.decode.desired_replicas,
    )
