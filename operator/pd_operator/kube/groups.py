"""Keeps the gang schedulers' groups in step with the workers' pods.

Their CRDs may be missing, or may come and go, so they are listed when needed and never watched.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from http import HTTPStatus

from pd_operator.kube import kinds, labels
from pd_operator.kube.build import gang
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.client import ApiError, KubeClient
from pd_operator.kube.kinds import Kind, Object
from pd_operator.kube.object_status import is_terminating
from pd_operator.kube.store import Store
from pd_operator.kube.writer import Writer

log = logging.getLogger(__name__)

CHECK_SECONDS = 30
RELEASE_SECONDS = 1


class PodGroups:
    """One PDCluster's PodGroups. Each exists for as long as any pod is in it."""

    def __init__(self, client: KubeClient, owner: Owner) -> None:
        self._client = client
        self._owner = owner
        self._kinds = set(kinds.POD_GROUPS)
        """The kinds of which the PDCluster may have a group. At first that is unknown."""
        self._synced: set[tuple[Kind, str]] = set()
        self._synced_at = -math.inf

    async def create(self, writer: Writer, pod: Object) -> None:
        """Creates the group of a pod that is about to be created, if it needs one."""
        if group := gang.pod_group(self._owner, pod):
            self._kinds.add(group[0])
            self._synced_at = -math.inf
            await writer.create_unless_present(*group)

    async def sync(self, writer: Writer, pods: Iterable[Object]) -> None:
        """Deletes the groups that have none of `pods`, and recreates those that someone deleted."""
        groups = filter(None, (gang.pod_group(self._owner, pod) for pod in pods))
        wanted = {(kind, body["metadata"]["name"]): body for kind, body in groups}
        if wanted.keys() == self._synced and time.monotonic() - self._synced_at < CHECK_SECONDS:
            return
        in_use = {kind for kind, _ in wanted}
        for kind in self._kinds | in_use:
            if await self._client.serves(kind):
                try:
                    await self._sync(
                        writer, kind, {n: wanted[k, n] for k, n in wanted if k is kind}
                    )
                except ApiError as error:
                    if not error.refused:
                        raise
                    if kind in in_use:
                        log.warning("Cannot keep the %s groups: %s", kind.group, error)
        self._kinds, self._synced, self._synced_at = in_use, set(wanted), time.monotonic()

    async def _sync(self, writer: Writer, kind: Kind, wanted: dict[str, Object]) -> None:
        selector = labels.selector(labels.MANAGED | labels.matching(self._owner.name))
        pages = self._client.pages(kind, self._owner.namespace, selector)
        live = {body["metadata"]["name"]: body async for page in pages for body in page["items"]}
        for name, body in live.items():
            if name not in wanted and not is_terminating(body):
                await writer.delete(kind, body)
        for name in wanted.keys() - live.keys():
            await writer.create_unless_present(kind, wanted[name])


async def release_from_kueue(client: KubeClient, store: Store, leading: Callable[[], bool]) -> None:
    """Removes Kueue's finalizer from workers' pods as they are deleted.

    In a serving group, Kueue keeps a deleted pod, and its quota, until a replacement joins the group.
    None ever does. Once the pods have gone, Kueue's Workload goes too. This is not a reconciler's job,
    because the pods of a deleted PDCluster need it as well.
    """
    while True:
        await asyncio.sleep(RELEASE_SECONDS)
        for pod in filter(gang.is_held_by_kueue, store.everywhere(kinds.POD) if leading() else ()):
            await _release(client, pod)


async def _release(client: KubeClient, pod: Object) -> None:
    metadata = pod["metadata"]
    kept = [name for name in metadata["finalizers"] if name != gang.KUEUE_FINALIZER]
    try:
        await client.replace(kinds.POD, {**pod, "metadata": {**metadata, "finalizers": kept}})
    except ApiError as error:
        if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
            log.warning("Cannot release the pod %s from Kueue: %s", metadata["name"], error)
