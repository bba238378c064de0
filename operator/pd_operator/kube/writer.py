"""Makes every write to the API server on behalf of one PDCluster.

Each response goes into the store, so that the next reconciliation sees it without waiting for a
watch.
"""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus

from pd_operator.kube import kinds, labels
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.client import ApiError, KubeClient
from pd_operator.kube.kinds import Kind, Object
from pd_operator.kube.object_status import is_terminating
from pd_operator.kube.store import Store
from pd_operator.plan.actions import Event

EVENT_CHARACTERS = 1024


class OutdatedError(Exception):
    """The PDCluster changed or the Lease was lost, so the reconciliation must start again."""


class Writer:
    """A writer is used for one reconciliation only."""

    def __init__(
        self, client: KubeClient, store: Store, cluster: Object, leading: Callable[[], bool]
    ) -> None:
        self._client = client
        self._store = store
        self._cluster = cluster
        self._owner = Owner.of(cluster)
        self._leading = leading
        self._confirmed = False

    async def write_status(self, status: Object) -> None:
        # No check is needed first, because this write fails if the copy is stale.
        self._confirmed = True
        await self.replace(kinds.CLUSTER, {**self._cluster, "status": status}, "status")

    async def create(self, kind: Kind, body: Object) -> Object:
        await self._confirm()
        created = await self._client.create(kind, body)
        if kind in kinds.CHILDREN:
            self._store.put(kind, created)
        return created

    async def create_unless_present(self, kind: Kind, body: Object) -> None:
        """For a name that is never reused, where an earlier call may have taken effect after all."""
        try:
            await self.create(kind, body)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise

    async def delete(self, kind: Kind, body: Object) -> None:
        """For a kind that the store does not hold."""
        await self._confirm()
        metadata = body["metadata"]
        await self._client.delete(
            kind, metadata["namespace"], metadata["name"], metadata["uid"], None
        )

    async def replace(self, kind: Kind, body: Object, subresource: str = "") -> Object:
        await self._confirm()
        replaced = await self._client.replace(kind, body, subresource)
        self._store.put(kind, replaced)
        return replaced

    async def delete_pod(self, name: str, uid: str | None, *, force: bool) -> None:
        """With a UID, this deletes only that pod, and never a later one of the same name."""
        await self._confirm()
        try:
            pod = await self._client.delete(
                kinds.POD, self._owner.namespace, name, uid, 0 if force else None
            )
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise
            if uid:
                self._store.remove(kinds.POD, {"metadata": {"uid": uid}}, math.inf)
            return
        metadata = pod["metadata"]
        if metadata.get("deletionGracePeriodSeconds") or metadata.get("finalizers"):
            self._store.put(kinds.POD, pod)
        elif "uid" in metadata:
            self._store.remove(kinds.POD, pod, math.inf)

    async def record(self, event: Event) -> None:
        owner, now = self._owner, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        body = {
            "metadata": {
                "namespace": owner.namespace,
                "generateName": f"{owner.name}.",
                "labels": labels.of(owner.name),
            },
            "involvedObject": {**owner.reference, "namespace": owner.namespace},
            "type": event.type,
            "reason": event.reason,
            "message": event.message[:EVENT_CHARACTERS],
            "source": {"component": "pdcluster-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await self.create(kinds.EVENT, body)

    async def _confirm(self) -> None:
        """Reads the PDCluster afresh before the first write, and raises OutdatedError if it
        changed. Separate watches are not ordered, so the deletion of a child can be seen before the
        deletion of the PDCluster that caused it."""
        if not self._confirmed:
            owner = self._owner
            fresh = await self._client.get(kinds.CLUSTER, owner.namespace, owner.name)
            if fresh is None or Owner.of(fresh) != owner:
                self._store.remove(kinds.CLUSTER, self._cluster, math.inf)
                raise OutdatedError
            self._store.put(kinds.CLUSTER, fresh)
            generation = fresh["metadata"]["generation"]
            if is_terminating(fresh) or generation != self._cluster["metadata"]["generation"]:
                raise OutdatedError
            self._confirmed = True
        if not self._leading():
            raise OutdatedError
