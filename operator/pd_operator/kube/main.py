"""The operator's process: the watches, leader election, the dashboard, and a task per PDCluster.

Every replica watches and serves the dashboard. Only the one that holds the Lease writes.
"""

import asyncio
import logging
import secrets
import socket
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp

from pd_operator.dashboard.registry import ClusterRegistry
from pd_operator.dashboard.server import serve
from pd_operator.errors import StartError
from pd_operator.kube import kinds
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.client import ApiError, KubeClient, connect, own_namespace
from pd_operator.kube.cordons import Cordons
from pd_operator.kube.groups import release_from_kueue
from pd_operator.kube.kinds import Object
from pd_operator.kube.lease import Lease
from pd_operator.kube.reconciler import OperatorContext, Reconciler
from pd_operator.kube.store import Key, Store
from pd_operator.kube.watch import Watcher

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options:
    namespaces: Sequence[str]
    engine_images: Mapping[str, str]
    lease: tuple[str, str] | None
    """The Lease's namespace and name. Without one, this is assumed to be the only replica."""
    host: str
    port: int


async def run(options: Options) -> None:
    """Runs until SIGINT or SIGTERM. It raises StartError if it cannot start."""
    registry = ClusterRegistry()
    # Connections are unlimited, so that one cluster's hung coordinators cannot use up the pool.
    http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    async with http, connect() as client, AsyncExitStack() as stack:
        operator = Operator(client, http, registry, options)
        await operator.list_first()
        try:
            await stack.enter_async_context(serve(registry, options.host, options.port))
        except OSError as error:
            where = f"{options.host}:{options.port}"
            raise StartError(f"cannot listen on {where}: {error}; choose another --port") from None
        await operator.run()


class Operator:
    def __init__(
        self,
        client: KubeClient,
        http: aiohttp.ClientSession,
        registry: ClusterRegistry,
        options: Options,
    ) -> None:
        self._registry = registry
        self._store = Store(self._changed)
        self._watcher = Watcher(client, self._store, options.namespaces, self._show_event)
        self._cordons = Cordons(client, self._wake_all)
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._lease = Lease(client, *options.lease, identity) if options.lease else None
        self._active = False
        self._reconcilers: dict[Key, tuple[Reconciler, asyncio.Task[None]]] = {}
        self._context = OperatorContext(
            client=client,
            store=self._store,
            watcher=self._watcher,
            cordons=self._cordons,
            http=http,
            registry=registry,
            engine_images=options.engine_images,
            operator_namespace=own_namespace(),
            leading=lambda: self._active and (self._lease is None or self._lease.held),
        )

    async def list_first(self) -> None:
        """Lists everything once, so that missing CRDs or permissions end the process at once. kopf
        would only log such errors."""
        try:
            await self._watcher.list_all()
        except ApiError as error:
            hints = {403: "; check the RBAC rules and --namespace", 404: "; install the CRDs first"}
            hint = hints.get(error.status or 0, "")
            raise StartError(f"cannot list what the operator manages: {error}{hint}") from None
        await self._cordons.read()

    async def run(self) -> None:
        releasing = release_from_kueue(self._context.client, self._store, self._context.leading)
        chores = (self._watcher.relist(), self._cordons.follow(), releasing, self._lead())
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(chore) for chore in chores]
            try:
                await self._watcher.watch(stopping=lambda: self._stop(tasks))
            finally:
                await self._stop(tasks)

    async def _stop(self, tasks: Sequence[asyncio.Task[None]]) -> None:
        held, self._active = self._active, False
        for task in (*tasks, *(task for _, task in self._reconcilers.values())):
            task.cancel()
        if self._lease and held:
            await self._lease.release()

    async def _lead(self) -> None:
        if self._lease is None:
            return self._activate()
        while True:
            await self._lease.acquire()
            catching_up = asyncio.create_task(self._catch_up())
            try:
                await self._lease.keep_renewing()
            finally:
                catching_up.cancel()
                self._active = False
            log.warning("Lost the Lease; standing by")

    async def _catch_up(self) -> None:
        """Lists everything before acting, since the watches may lack the previous leader's last
        writes."""
        await self._watcher.list_with_retries()
        self._activate()

    def _activate(self) -> None:
        log.info("Active, with %d PDClusters", len(self._reconcilers))
        self._active = True
        self._wake_all()

    def _wake_all(self) -> None:
        for reconciler, _ in self._reconcilers.values():
            reconciler.wake()

    def _changed(self, key: Key) -> None:
        cluster = self._store.get(key, kinds.CLUSTER, key[1])
        owner = Owner.of(cluster) if cluster else None
        if key in self._reconcilers and self._reconcilers[key][0].owner != owner:
            self._reconcilers.pop(key)[1].cancel()
            self._registry.forget(*key)
        if key in self._reconcilers:
            self._reconcilers[key][0].wake()
        elif owner:
            reconciler = Reconciler(self._context, owner)
            self._reconcilers[key] = reconciler, asyncio.create_task(reconciler.run())

    def _show_event(self, event: Object) -> None:
        key = (event["metadata"]["namespace"], event["involvedObject"].get("name", ""))
        if key in self._reconcilers:
            reason, message = event.get("reason", ""), event.get("message", "")
            self._registry.event(*key, reason, message, warning=event.get("type") == "Warning")
