"""Creates and updates all of a PDCluster's objects except worker pods, writing only what differs."""

import time
from collections.abc import Iterator

from pd_operator.api import names
from pd_operator.api.names import Role
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus, Problem
from pd_operator.kube import kinds, labels
from pd_operator.kube.build import network, pools
from pd_operator.kube.build.coordinator import wanted_deployment
from pd_operator.kube.build.merge import TemplateError
from pd_operator.kube.build.owner import Owner, controller_uid
from pd_operator.kube.client import ApiError, KubeClient
from pd_operator.kube.kinds import Kind, Object
from pd_operator.kube.object_status import has_ended, is_overdue, is_terminating
from pd_operator.kube.store import Store
from pd_operator.kube.writer import Writer

RETRY_SECONDS = 10


class ChildError(Exception):
    """An object cannot be created until a person changes something."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(reason=reason, message=message)


def covers(live: object, wanted: object) -> bool:
    """Whether `live` matches `wanted`, ignoring fields that the server or an administrator added."""
    if isinstance(wanted, dict) and isinstance(live, dict):
        return all(
            live.get(field) == value
            if field.lower().endswith("selector")
            else covers(live.get(field), value)
            for field, value in wanted.items()
        )
    if isinstance(wanted, list) and isinstance(live, list):
        return len(live) == len(wanted) and all(map(covers, live, wanted))
    return live == wanted


class Children:
    def __init__(
        self, client: KubeClient, store: Store, owner: Owner, operator_namespace: str | None
    ) -> None:
        self._client = client
        self._store = store
        self._owner = owner
        self._policy = network.network_policy(owner, operator_namespace)
        self._written: dict[tuple[Kind, str], tuple[str, Object]] = {}
        self._failed: dict[tuple[Kind, str], tuple[float, Object, Problem]] = {}
        self.problem: Problem | None = None
        """Why the last `sync` could not create or update one of the objects."""

    def get(self, kind: Kind, name: str) -> Object | None:
        """Returns the object if this PDCluster owns it or nothing does.

        An object that an earlier PDCluster of the same name still owns is not returned.
        """
        live = self._store.get((self._owner.namespace, self._owner.name), kind, name)
        return live if live and controller_uid(live) in (None, self._owner.uid) else None

    def pool(self, role: Role) -> Object | None:
        return self.get(kinds.POOL, names.pool_name(self._owner.name, role))

    def coordinator_pods(self) -> list[Object]:
        return [
            pod
            for pod in self._store.all((self._owner.namespace, self._owner.name), kinds.POD)
            if pod["metadata"]["labels"].get(names.ROLE_LABEL) == labels.COORDINATOR
            and not has_ended(pod)
            and not is_overdue(pod, time.time())
        ]

    async def scale(self, writer: Writer, role: Role, replicas: int) -> None:
        if live := self.pool(role):
            await writer.replace(kinds.POOL, {**live, "spec": {"replicas": replicas}})

    async def sync(
        self,
        writer: Writer,
        spec: PDClusterSpec,
        status: PDClusterStatus,
        key_id: str,
        sees_cordons: bool,
    ) -> None:
        """Brings every object up to date. One that cannot be written does not block the others."""
        problems = []
        try:
            for kind, wanted in self._wanted(spec, status, key_id, sees_cordons):
                problems.append(await self._attempt(writer, kind, wanted))
        except TemplateError as error:
            problems.append(Problem(reason="InvalidTemplate", message=str(error)))
        self.problem = next(filter(None, problems), None)
        for role in names.ROLES:
            shown = pools.pool_status(self._owner, role, spec, status).to_json()
            if (live := self.pool(role)) and not covers(live.get("status"), shown):
                await writer.replace(kinds.POOL, {**live, "status": shown}, "status")

    def _wanted(
        self, spec: PDClusterSpec, status: PDClusterStatus, key_id: str, sees_cordons: bool
    ) -> Iterator[tuple[Kind, Object]]:
        owner = self._owner
        for service in network.services(owner, spec.coordinator.scheme):
            yield kinds.SERVICE, service
        yield kinds.POLICY, self._policy
        for role in names.ROLES:
            pool = pools.pool(owner, role, status.pool(role).desired_replicas)
            # The spec of an existing PDPool is left alone, because an autoscaler may own it.
            yield kinds.POOL, {**pool, "spec": {}} if self.pool(role) else pool
            budget = pools.pool_budget(owner, role, spec, status, time.time(), sees_cordons)
            yield kinds.BUDGET, budget
        live = self.get(kinds.DEPLOYMENT, owner.coordinator)
        image, pods = status.engine_images.get("Cpu"), self.coordinator_pods()
        yield kinds.BUDGET, pools.coordinator_budget(owner, pods, time.time())
        yield kinds.DEPLOYMENT, wanted_deployment(owner, spec, image, key_id, live, pods)

    async def _attempt(self, writer: Writer, kind: Kind, wanted: Object) -> Problem | None:
        slot = (kind, wanted["metadata"]["name"])
        if slot in self._failed:
            retry_at, tried, problem = self._failed[slot]
            if tried == wanted and time.monotonic() < retry_at:
                return problem
            del self._failed[slot]
        try:
            await self._ensure(writer, kind, wanted)
        except ChildError as error:
            problem = error.problem
        except ApiError as error:
            if not error.refused:
                raise
            problem = Problem(reason="CreateFailed", message=f"{kind.name} {slot[1]}: {error}")
        else:
            return None
        self._failed[slot] = (time.monotonic() + RETRY_SECONDS, wanted, problem)
        return problem

    async def _ensure(self, writer: Writer, kind: Kind, wanted: Object) -> None:
        name = wanted["metadata"]["name"]
        live = self.get(kind, name) or await self._find(kind, name)
        if live is None:
            written = await writer.create(kind, wanted)
        elif is_terminating(live) or self._is_current(kind, live, wanted):
            return
        else:
            metadata = live["metadata"] | wanted["metadata"]
            metadata["labels"] = live["metadata"].get("labels", {}) | metadata["labels"]
            spec = live["spec"] | wanted["spec"]
            written = await writer.replace(kind, {**live, "metadata": metadata, "spec": spec})
        self._written[kind, name] = (written["metadata"]["resourceVersion"], wanted)

    def _is_current(self, kind: Kind, live: Object, wanted: Object) -> bool:
        # An admission webhook may alter what is written. An object that is unchanged since the last
        # write counts as current, or it would be rewritten for ever.
        metadata = live["metadata"]
        as_written = self._written.get((kind, metadata["name"])) == (
            metadata["resourceVersion"],
            wanted,
        )
        return as_written or covers(live, wanted)

    async def _find(self, kind: Kind, name: str) -> Object | None:
        """Asks the API server for an object that the store lacks.

        It may be this PDCluster's and have lost its labels, or be left from an earlier PDCluster of
        the same name. Any other object is a name conflict.
        """
        owner = self._owner
        live = await self._client.get(kind, owner.namespace, name)
        if live is None or controller_uid(live) == owner.uid:
            return live
        if not covers(live["metadata"].get("labels"), labels.MANAGED | labels.matching(owner.name)):
            raise ChildError(
                "NameConflict",
                f"the {kind.name} {name} exists and belongs to something else; "
                "delete it, or give the PDCluster another name",
            )
        return live
