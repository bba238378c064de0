"""Keeps the store current: at once through kopf's watches, and for certain through listings.

A watch can go silent without closing, and one that restarts never reports what was deleted in the
meantime. So everything is also listed every `RELIST_SECONDS`, which bounds how long the operator can
be wrong, whatever becomes of its watches.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import kopf

from pd_operator.api.names import CLUSTER_LABEL
from pd_operator.kube import kinds, labels
from pd_operator.kube.client import PAGE_OBJECTS, ApiError, Client
from pd_operator.kube.kinds import Kind, Object
from pd_operator.kube.store import Key, Store, version

log = logging.getLogger(__name__)

RELIST_SECONDS = 30
RETRY_SECONDS = 2
WATCH_SECONDS = 60
WATCHED = (kinds.CLUSTER, *kinds.CHILDREN)


def _selector(kind: Kind) -> str:
    return "" if kind is kinds.CLUSTER else labels.selector(labels.MANAGED)


class Watcher:
    def __init__(
        self,
        client: Client,
        store: Store,
        namespaces: Sequence[str],
        recorded: Callable[[Object], None],
    ) -> None:
        """No namespaces means all of them. `recorded` gets each Event that any replica writes."""
        self._recorded = recorded
        self._client = client
        self._store = store
        self._namespaces = namespaces

    async def watch(self, stopping: Callable[[], Awaitable[None]]) -> None:
        """Runs kopf until SIGINT or SIGTERM. On its way out it waits for every task begun since its
        start, so `stopping` must end them."""
        registry = kopf.OperatorRegistry()

        @kopf.on.cleanup(registry=registry)
        async def clean_up(**_: Any) -> None:
            await stopping()

        settings = kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True  # it would need the right to list CRDs and namespaces
        settings.queueing.idle_timeout = 1
        settings.watching.chunk_size = PAGE_OBJECTS
        settings.watching.server_timeout = WATCH_SECONDS
        settings.watching.client_timeout = WATCH_SECONDS + 10
        settings.watching.reconnect_backoff = 0.5
        settings.networking.connect_timeout = 10
        settings.networking.request_timeout = 30
        # Once its retries run out, kopf ends that watch and carries on without it.
        settings.networking.error_backoffs = itertools.repeat(RETRY_SECONDS)
        kopf.on.login(registry=registry)(kopf.login_via_client)
        for kind in (*WATCHED, kinds.EVENT):
            if selector := _selector(kind):
                settings.watching.label_selectors[kind.group, kind.version, kind.plural] = selector
            self._register(registry, kind)
        await kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=not self._namespaces,
            namespaces=self._namespaces,
        )

    def _register(self, registry: kopf.OperatorRegistry, kind: Kind) -> None:
        @kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)
        async def record(event: kopf.RawEvent, **_: Any) -> None:
            body = dict(event["object"])
            if kind is kinds.EVENT:
                if event["type"] == "ADDED":
                    self._recorded(body)
            elif event["type"] == "DELETED":
                self._store.remove(kind, body)
            else:
                self._store.put(kind, body)

    async def list_all(self) -> None:
        scopes: list[str | None] = [*self._namespaces] or [None]
        for namespace, kind in itertools.product(scopes, WATCHED):
            await self._list(kind, namespace)

    async def list_one(self, key: Key) -> None:
        namespace, cluster = key
        if body := await self._client.get(kinds.CLUSTER, namespace, cluster):
            self._store.put(kinds.CLUSTER, body)
        for kind in kinds.CHILDREN:
            await self._list(kind, namespace, cluster)

    async def list_patiently(self) -> None:
        while True:
            try:
                return await self.list_all()
            except ApiError as error:
                log.warning("Cannot list what the operator manages: %s", error)
                await asyncio.sleep(RETRY_SECONDS)

    async def relist(self) -> None:
        while True:
            await asyncio.sleep(RELIST_SECONDS)
            await self.list_patiently()

    async def _list(self, kind: Kind, namespace: str | None, cluster: str | None = None) -> None:
        selector = _selector(kind) + (f",{CLUSTER_LABEL}={cluster}" if cluster else "")
        uids: set[str] = set()
        async for page in self._client.pages(kind, namespace, selector):
            as_of = version(page)
            for body in page["items"]:
                uids.add(body["metadata"]["uid"])
                self._store.put(kind, body)
        self._store.retain(
            kind, uids, as_of, lambda key: namespace in (None, key[0]) and cluster in (None, key[1])
        )
