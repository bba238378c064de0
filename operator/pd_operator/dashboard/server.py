"""The operator's HTTP server, with the dashboard, `/metrics` and `/healthz`. It is read-only."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import resources
from typing import Any

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import TypeAdapter

from pd_admin.timeline import (
    TimelineView,
    failed_path,
    last_failures,
    meant_by,
    request_path,
    slowest_path,
)
from pd_operator.dashboard import responses
from pd_operator.dashboard.registry import ClusterRecord, ClusterRegistry
from pd_operator.dashboard.scraper import Scraper

_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to parse any string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_LISTED = 5
_TIMELINES = TypeAdapter[list[TimelineView] | TimelineView](list[TimelineView] | TimelineView)
_SCRAPE_WAIT_SECONDS = 0.5


@asynccontextmanager
async def serve(registry: ClusterRegistry, host: str, port: int) -> AsyncIterator[int]:
    """Yields the port that it listens on. Raises `OSError` if it cannot."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        scraper = Scraper(registry, session)
        runner = web.AppRunner(
            _Routes(registry, scraper).application(), access_log=None, shutdown_timeout=1
        )
        await runner.setup()
        scraping = asyncio.create_task(scraper.run())
        try:
            await web.TCPSite(runner, host, port).start()
            yield runner.addresses[0][1]
        finally:
            scraping.cancel()
            await runner.cleanup()


class _Routes:
    def __init__(self, registry: ClusterRegistry, scraper: Scraper) -> None:
        self._registry = registry
        self._scraper = scraper
        folder = resources.files("pd_operator.dashboard") / "static"
        self._files = {file.name: file for file in folder.iterdir()}

    def application(self) -> web.Application:
        async def protect(_: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(_HEADERS)

        application = web.Application()
        application.on_response_prepare.append(protect)
        application.add_routes(
            [
                web.get("/", self._file),
                web.get("/static/{name}", self._file),
                web.get("/healthz", self._healthz),
                web.get("/metrics", self._metrics),
                web.get("/api/clusters", self._clusters),
                web.get("/api/cluster", self._cluster),
                web.get("/api/requests", self._requests),
                web.get("/api/local", self._local),
            ]
        )
        return application

    async def _file(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        content_type = _TYPES.get(name.rpartition(".")[2])
        if name not in self._files or content_type is None:
            raise web.HTTPNotFound
        return web.Response(text=self._files[name].read_text("utf-8"), content_type=content_type)

    async def _healthz(self, _: web.Request) -> web.Response:
        """This runs on the reconcilers' event loop, so an answer shows that the loop is not
        blocked."""
        return web.Response(text="ok\n")

    async def _metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=self._registry.metrics.render(), headers=headers)

    async def _clusters(self, _: web.Request) -> web.Response:
        self._registry.listed_at = time.time()
        if rounds := [*filter(None, map(self._scraper.refresh, self._registry.clusters.values()))]:
            await asyncio.wait(rounds, timeout=_SCRAPE_WAIT_SECONDS)
        clusters, now = sorted(self._registry.clusters.items()), time.time()
        return _answer(clusters=[responses.summary(cluster, now) for _, cluster in clusters])

    async def _cluster(self, request: web.Request) -> web.Response:
        try:
            since = float(request.query.get("since", 0))
        except ValueError:
            raise web.HTTPBadRequest(text="since must be a number of unix seconds\n") from None
        if (cluster := self._named(request)) is None:
            return _answer(cluster=None)
        cluster.viewed_at = time.time()
        if round_ := self._scraper.refresh(cluster):
            await asyncio.wait([round_], timeout=_SCRAPE_WAIT_SECONDS)
        return _answer(cluster=responses.detail(cluster, time.time(), since))

    async def _local(self, request: web.Request) -> web.Response:
        """A local fleet as a PDCluster, for the CLI. A spec from Kubernetes is not for everyone."""
        cluster = self._registry.clusters.get(("", request.query.get("name", "")))
        if cluster is None or cluster.spec is None:
            raise web.HTTPNotFound
        return _answer(spec=cluster.spec.to_json(), status=cluster.status.to_json())

    async def _requests(self, request: web.Request) -> web.Response:
        """Answers with the request that has `id`, or else with the last that failed and the slowest.

        Every coordinator is asked, because only the one that took a request knows of it.
        """
        cluster = self._named(request)
        urls = list(cluster.coordinators.values()) if cluster else []

        async def newest_first(path: str) -> tuple[list[TimelineView], int]:
            answers = await asyncio.gather(*(self._timelines(url, path) for url in urls))
            found = [timeline for answer in answers for timeline in answer or ()]
            return sorted(found, key=lambda timeline: -timeline.ended_at), answers.count(None)

        if request_id := request.query.get("id"):
            found, silent = await newest_first(request_path(request_id))
            meant = meant_by(request_id, found)
            return _answer(requests=[responses.request(meant)] if meant else [], silent=silent)
        (slow, silent), (failed, _) = await asyncio.gather(
            newest_first(slowest_path(_LISTED)), newest_first(failed_path(_LISTED))
        )
        slow.sort(key=lambda timeline: -timeline.seconds)
        failed = last_failures([each for each in failed if each.has_failed], _LISTED)
        return _answer(
            requests=list(map(responses.request, slow[:_LISTED])),
            failed=list(map(responses.request, failed)),
            silent=silent,
            asked=len(urls),
        )

    async def _timelines(self, admin_url: str, path: str) -> list[TimelineView] | None:
        try:
            found = _TIMELINES.validate_json(await self._scraper.get(admin_url, path) or b"[]")
        except (OSError, ValueError):
            return None
        return found if isinstance(found, list) else [found]

    def _named(self, request: web.Request) -> ClusterRecord | None:
        key = request.query.get("namespace", ""), request.query.get("name", "")
        return self._registry.clusters.get(key)


def _answer(**document: Any) -> web.Response:
    """Adds the operator's time to a response, because the viewer's clock may be wrong."""
    return web.json_response({"now": time.time(), **document})
