"""Keeps the store current, quickly through kopf's watches and reliably through periodic listings.

A watch can hang without closing, and one that restarts never reports what was deleted in the
meantime. So everything is also listed every `RELIST_SECONDS`, which bounds how stale the store can
be.

kopf gives up on a watch that is answered with HTTP 410, or with an error event of any other code,
and then cancels every task in its event loop. So kopf gets its own thread and loop, and is
restarted. A restart leaves a gap of some seconds, and the dashboard misses the Events of that time.
"""

import asyncio
import itertools
import logging
import signal
import threading
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Any

import kopf

from pd_operator.api.names import CLUSTER_LABEL
from pd_operator.kube import kinds, labels
from pd_operator.kube.client import PAGE_OBJECTS, ApiError, KubeClient
from pd_operator.kube.kinds import Kind, Object
from pd_operator.kube.store import Key, Store, version

log = logging.getLogger(__name__)

RELIST_SECONDS = 30
RETRY_SECONDS = 2
WATCH_SECONDS = 60
WATCHED = (*kinds.CHILDREN, kinds.CLUSTER)
"""PDClusters are listed last, so that a status is never judged against a listing of older pods."""

Deliver = Callable[[Kind, str | None, Object], None]
"""A function that passes an event's kind, type and object from kopf's thread to the main loop."""

# kopf warns that it gets no signals in a thread. That is harmless, as `Watcher.watch` handles them.
logging.getLogger("kopf._core.reactor.running").addFilter(
    lambda record: not record.getMessage().startswith("OS signals are ignored")
)
# kopf retries a forbidden watch for ever, and would log it every time. The listings log it once.
logging.getLogger("kopf._cogs.clients.watching").addFilter(
    lambda record: "APIForbiddenError" not in record.getMessage()
)


def _selector(kind: Kind) -> str:
    return "" if kind is kinds.CLUSTER else labels.selector(labels.MANAGED)


class Watcher:
    def __init__(
        self,
        client: KubeClient,
        store: Store,
        namespaces: Sequence[str],
        recorded: Callable[[Object], None],
    ) -> None:
        """An empty `namespaces` means all.

        `recorded` is called with each Event that a replica writes.
        """
        self._recorded = recorded
        self._client = client
        self._store = store
        self._namespaces = namespaces
        self._newest: dict[Kind, int] = {}
        """The highest version that a watch or a listing has reported."""
        self._restart_watches: Callable[[], object] = lambda: None
        self.forbidden: set[str] = set()
        """The namespaces that could not be listed, and that the store may know only in part. A
        namespace is forbidden once it has been deleted, because the operator's Role goes with it."""

    async def watch(self, stopping: Callable[[], Awaitable[None]]) -> None:
        """Watches until SIGINT or SIGTERM. It then awaits `stopping` first, as kopf is slow to end."""
        ours, signalled = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            ours.add_signal_handler(number, signalled.set)
        theirs, stop = asyncio.new_event_loop(), asyncio.Event()
        finished = threading.Event()
        self._restart_watches = lambda: theirs.call_soon_threadsafe(stop.set)

        def deliver(kind: Kind, change: str | None, body: Object) -> None:
            ours.call_soon_threadsafe(self._record, kind, change, body)

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: theirs) as runner:
                runner.run(_keep_watching(self._namespaces, deliver, stop, finished))

        thread = threading.Thread(target=run, name="kopf")
        thread.start()
        try:
            await signalled.wait()
            await stopping()
        finally:
            finished.set()
            theirs.call_soon_threadsafe(stop.set)
            await asyncio.to_thread(thread.join)

    def _record(self, kind: Kind, change: str | None, body: Object) -> None:
        self._newest[kind] = max(version(body), self._newest.get(kind, 0))
        if kind is kinds.EVENT:
            if change == "ADDED":
                self._recorded(body)
        elif change == "DELETED":
            self._store.remove(kind, body)
        else:
            self._store.put(kind, body)

    async def list_all(self) -> None:
        """Passes over a forbidden namespace, unless no other is left."""
        scopes: list[str | None] = [*self._namespaces] or [None]
        refusals = []
        for namespace in scopes:
            try:
                for kind in WATCHED:
                    await self._list(kind, namespace)
            except ApiError as error:
                if namespace is None or error.status != HTTPStatus.FORBIDDEN:
                    raise
                if namespace not in self.forbidden:
                    log.warning("Cannot serve the namespace %s for now: %s", namespace, error)
                self.forbidden.add(namespace)
                refusals.append(error)
            else:
                if namespace in self.forbidden:
                    log.info("Serving the namespace %s again", namespace)
                    self.forbidden.remove(namespace)
        if len(refusals) == len(scopes):
            raise refusals[0]

    async def list_one(self, key: Key) -> None:
        namespace, cluster = key
        asked_at = self._store.moment
        if body := await self._client.get(kinds.CLUSTER, namespace, cluster):
            self._store.put(kinds.CLUSTER, body, asked_at)
        for kind in kinds.CHILDREN:
            await self._list(kind, namespace, cluster)

    async def list_with_retries(self) -> None:
        while True:
            try:
                return await self.list_all()
            except ApiError as error:
                log.warning("Cannot list what the operator manages: %s", error)
                await asyncio.sleep(RETRY_SECONDS)

    async def relist(self) -> None:
        while True:
            await asyncio.sleep(RELIST_SECONDS)
            await self.list_with_retries()

    async def _list(self, kind: Kind, namespace: str | None, cluster: str | None = None) -> None:
        selector = _selector(kind) + (f",{CLUSTER_LABEL}={cluster}" if cluster else "")
        uids: set[str] = set()
        asked_at, newest = self._store.moment, self._newest.get(kind, 0)
        async for page in self._client.pages(kind, namespace, selector):
            as_of = version(page)
            for body in page["items"]:
                uids.add(body["metadata"]["uid"])
                self._store.put(kind, body, asked_at)

        def covers(key: Key) -> bool:
            return namespace in (None, key[0]) and cluster in (None, key[1])

        self._store.retain(kind, uids, as_of, covers, asked_at)
        if as_of < newest:
            # A watch that resumes from a version in the future would stay silent until it comes.
            log.warning("Versions went back from %d to %d: was etcd restored?", newest, as_of)
            self._newest.clear()
            self._restart_watches()
        self._newest[kind] = max(as_of, self._newest.get(kind, 0))


async def _keep_watching(
    namespaces: Sequence[str], deliver: Deliver, stop: asyncio.Event, finished: threading.Event
) -> None:
    """Setting `stop` ends the watches, which then start afresh unless `finished` is set too."""
    while not finished.is_set():
        stop.clear()
        try:
            await kopf.operator(
                registry=_registry(deliver),
                settings=_settings(),
                standalone=True,
                clusterwide=not namespaces,
                namespaces=namespaces,
                stop_flag=stop,
            )
        except Exception as error:
            log.warning("Starting the watches again, after: %s", error)
            await asyncio.sleep(RETRY_SECONDS)


def _registry(deliver: Deliver) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    def register(kind: Kind) -> None:
        @kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)
        async def record(event: kopf.RawEvent, **_: Any) -> None:
            # The metadata is copied, because the store edits it while kopf still reads it.
            body = event["object"]
            deliver(kind, event["type"], {**body, "metadata": dict(body["metadata"])})

    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind in (*WATCHED, kinds.EVENT):
        register(kind)
    return registry


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # Scanning needs permission to list CRDs and namespaces.
    settings.queueing.idle_timeout = 1
    settings.watching.chunk_size = PAGE_OBJECTS
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS + 10
    settings.watching.reconnect_backoff = 0.5
    settings.networking.connect_timeout = 10
    settings.networking.request_timeout = 30
    # The retries are endless, because kopf gives up once they run out.
    settings.networking.error_backoffs = itertools.repeat(RETRY_SECONDS)
    # By default, kopf would SIGKILL the process some time after each failure.
    settings.process.ultimate_exiting_timeout = None
    for kind in (*WATCHED, kinds.EVENT):
        if selector := _selector(kind):
            settings.watching.label_selectors[kind.group, kind.version, kind.plural] = selector
    return settings
