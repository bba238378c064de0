"""Does what a plan says: first the status, then the actions, then the Events."""

import logging
import time
from collections.abc import Callable

from pd_operator.api import names
from pd_operator.api.status import PDClusterStatus, WorkerState
from pd_operator.kube import kinds, labels
from pd_operator.kube.build.owner import Owner, controller_uid
from pd_operator.kube.build.pod import has_key
from pd_operator.kube.children import Children
from pd_operator.kube.client import ApiError
from pd_operator.kube.creator import Creator
from pd_operator.kube.kinds import Object
from pd_operator.kube.object_status import is_overdue, is_terminating
from pd_operator.kube.writer import Writer
from pd_operator.metrics import Metrics
from pd_operator.plan.actions import (
    Action,
    AssignRoles,
    CreateWorker,
    DeletePod,
    Event,
    LabelPod,
    Plan,
    ScalePool,
)

log = logging.getLogger(__name__)


class Executor:
    def __init__(
        self,
        owner: Owner,
        children: Children,
        metrics: Metrics,
        creator: Creator,
        assign: Callable[[AssignRoles], None],
    ) -> None:
        self._owner = owner
        self._children = children
        self._metrics = metrics
        self._creator = creator
        self._assign = assign
        self._log_fields = {"namespace": owner.namespace, "cluster": owner.name}

    async def adopt_pods(self, writer: Writer, pods: list[Object], key_id: str) -> None:
        """Adopts worker pods that have no owner, and deletes those that use an old key of the
        Secret."""
        for pod in pods:
            metadata = pod["metadata"]
            if metadata["labels"].get(names.ROLE_LABEL) not in names.ROLES or is_terminating(pod):
                continue
            if not has_key(pod, key_id):
                await writer.delete_pod(metadata["name"], metadata["uid"], force=False)
            elif controller_uid(pod) is None:
                adopted = {**metadata, "ownerReferences": self._owner.references}
                await writer.replace(kinds.POD, {**pod, "metadata": adopted})

    async def delete_overdue_coordinators(self, writer: Writer, pods: list[Object]) -> None:
        """Deletes by force any coordinator pod that has outlived its grace period.

        On a dead node, such a pod would stay in the workers' DNS until the node returned.
        """
        for pod in pods:
            metadata = pod["metadata"]
            ours = metadata["labels"].get(names.ROLE_LABEL) == labels.COORDINATOR
            if ours and metadata.get("deletionGracePeriodSeconds") and is_overdue(pod, time.time()):
                await writer.delete_pod(metadata["name"], metadata["uid"], force=True)

    async def carry_out(
        self, writer: Writer, plan: Plan, before: PDClusterStatus, pods: list[Object], key_id: str
    ) -> None:
        """A failed action does not block the others. The planner repeats all but creations, which
        the creator remembers before anything can fail."""
        if plan.status != before:
            await writer.write_status(plan.status.to_json())
        workers = (worker for role in names.ROLES for worker in plan.status.pool(role).workers)
        self._creator.keep({w.incarnation for w in workers if w.state is WorkerState.CREATING})
        for action in plan.actions:
            if isinstance(action, CreateWorker):
                self._request(action, pods, key_id)
        errors = []
        for action in plan.actions:
            try:
                await self._act(writer, action, pods)
            except ApiError as error:
                errors.append(error)
                # The API server is unreachable, so every further action would time out too.
                if error.status is None:
                    raise
        await self._creator.create(writer)
        for event in plan.events:
            await self._record(writer, event)
        if errors:
            raise errors[0]

    async def _act(self, writer: Writer, action: Action, pods: list[Object]) -> None:
        match action:
            case DeletePod():
                await writer.delete_pod(action.name, action.uid, force=action.force)
            case ScalePool():
                await self._children.scale(writer, action.role, action.replicas)
            case AssignRoles():
                self._assign(action)
            case LabelPod():
                await self._label(writer, action, pods)

    async def _label(self, writer: Writer, action: LabelPod, pods: list[Object]) -> None:
        ours = labels.of(self._owner.name, action.role) | {names.REVISION_LABEL: action.revision}
        for pod in pods:
            if (metadata := pod["metadata"])["name"] == action.name:
                labelled = {**metadata, "labels": metadata["labels"] | ours}
                await writer.replace(kinds.POD, {**pod, "metadata": labelled})

    def _request(self, worker: CreateWorker, pods: list[Object], key_id: str) -> None:
        owner = self._owner
        if worker.replaces:
            self._metrics.replaced(
                owner.namespace, owner.name, worker.blueprint.role, worker.replaces
            )
        self._creator.add(worker, key_id, _suspect_nodes(worker, pods))

    async def _record(self, writer: Writer, event: Event) -> None:
        level = logging.WARNING if event.type == "Warning" else logging.INFO
        log.log(level, "%s", event.message, extra={**self._log_fields, "reason": event.reason})
        try:
            await writer.record(event)
        except ApiError as error:
            log.warning("Cannot record an Event: %s", error, extra=self._log_fields)


def _suspect_nodes(worker: CreateWorker, pods: list[Object]) -> set[str]:
    """Returns the nodes on which the worker's predecessor stopped responding.

    Kubernetes may still consider those nodes healthy.
    """
    if worker.replaces not in ("WorkerLost", "NodeUnresponsive"):
        return set()
    former = (p for p in pods if p["metadata"]["labels"].get(names.WORKER_LABEL) == worker.name)
    return {pod["spec"]["nodeName"] for pod in former if "nodeName" in pod["spec"]}
