"""One pool's workers while a plan is being made, and the pod actions that follow from them.

Invariants:
- A worker's pods are created only by the plan that records its incarnation, so none is reused.
- A pod is deleted only once its worker is recorded as leaving or failed.
- A recorded worker's pods belong to the pool that lists it, whatever their labels say.

So a stale list of pods can neither create a worker twice nor remove a second worker by mistake.
"""

import dataclasses
import itertools
from collections.abc import Iterator

from pd_operator.api.names import Role, other_role, pod_name, worker_name
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus, Worker, WorkerState
from pd_operator.plan.actions import Action, CreateWorker, DeletePod, Event, LabelPod
from pd_operator.plan.blueprint import Blueprint, digest
from pd_operator.plan.observed import Observed, Pod


class PoolPlan:
    def __init__(
        self, role: Role, spec: PDClusterSpec, observed: Observed, pins: PDClusterStatus, now: float
    ) -> None:
        self.role = role
        self.now = now
        self.before = observed.status.pool(role)
        self.target = Blueprint.of(spec, role, pins)
        self.stable = Blueprint.loads(self.before.stable_blueprint)
        self.in_place = self.before.in_place and self.before.revision == self.target.revision
        self.events: list[Event] = []

        pinned = spec.pool(role).replicas
        scaled = observed.pool_replicas.get(role, self.before.desired_replicas)
        self.desired = scaled if pinned is None else pinned

        self._observed = observed
        self._workers = {worker.incarnation: worker for worker in self.before.workers}
        self._created: dict[str, CreateWorker] = {}
        self._pods: dict[str, list[Pod]] = {}
        peers = observed.status.pool(other_role(role)).workers
        elsewhere = {worker.incarnation for worker in peers}
        self._names_elsewhere = {w.name for w in peers if w.state is not WorkerState.STOPPING}
        """A worker keeps its name when it moves, so the other pool may hold names of this one."""
        for pod in observed.pods:
            labelled = pod.role == role and pod.incarnation not in elsewhere
            if labelled or pod.incarnation in self._workers:
                self._pods.setdefault(pod.incarnation, []).append(pod)
                if pod.incarnation not in self._workers:
                    self._adopt(pod)

    def _adopt(self, pod: Pod) -> None:
        """Records a worker for a pod that the status does not list.

        If the status is empty, it was lost, and the worker is kept. Otherwise the worker was
        removed earlier, and its pod is drained.
        """
        self._workers[pod.incarnation] = Worker(
            name=pod.worker,
            incarnation=pod.incarnation,
            revision=pod.revision,
            pods=pod.count,
            state=WorkerState.DRAINING if self.before.revision else WorkerState.STARTING,
            since=self.now,
        )

    @property
    def workers(self) -> list[Worker]:
        return list(self._workers.values())

    @property
    def active(self) -> list[Worker]:
        """The workers that are neither draining nor stopping."""
        return [worker for worker in self._workers.values() if not worker.leaving]

    @property
    def new(self) -> list[Worker]:
        """The active workers of the target revision."""
        return [worker for worker in self.active if worker.revision == self.target.revision]

    @property
    def old(self) -> list[Worker]:
        """The active workers of any other revision."""
        return [worker for worker in self.active if worker.revision != self.target.revision]

    @property
    def leaving(self) -> list[Worker]:
        """The draining or stopping workers that still have pods, and so may still hold a GPU."""
        return [worker for worker in self._workers.values() if worker.leaving and self.pods(worker)]

    @property
    def remaining(self) -> list[Worker]:
        """The workers to record in status: the active ones, and leaving ones that still have pods."""
        return [
            worker for worker in self._workers.values() if not worker.leaving or self.pods(worker)
        ]

    @property
    def rolling(self) -> bool:
        return any(worker.revision != self.target.revision for worker in self.remaining)

    @property
    def incarnations(self) -> int:
        return self.before.incarnations + len(self._created)

    @property
    def fallback(self) -> Blueprint | None:
        """The stable blueprint, if it differs from the target."""
        return self.stable if self.stable and self.stable.revision != self.target.revision else None

    def pods(self, worker: Worker) -> list[Pod]:
        return self._pods.get(worker.incarnation, [])

    def is_settled(self, worker: Worker) -> bool:
        """Whether Kubernetes, whose probes lag behind the coordinators, counts it as ready too."""
        return worker.ready and all(pod.ready for pod in self.pods(worker))

    def blueprint(self, revision: str) -> Blueprint | None:
        """Returns the blueprint of the target or stable revision, or None for an abandoned one."""
        return next((b for b in (self.target, self.stable) if b and b.revision == revision), None)

    def update(self, worker: Worker, **changes: object) -> Worker:
        """Returns the changed worker. A change of `state` also sets `since` to now."""
        if changes.get("state", worker.state) != worker.state:
            changes["since"] = self.now
        if any(getattr(worker, field) != value for field, value in changes.items()):
            worker = self._workers[worker.incarnation] = worker.model_copy(update=changes)
        return worker

    def add(
        self, blueprint: Blueprint, heals: Worker | None = None, reason: str | None = None
    ) -> None:
        """Creates a worker.

        A replacement for `heals` takes that worker's name if it is free, and its count of failures
        if the revision is the same.
        """
        taken = {
            worker.name for worker in self.remaining if worker.state is not WorkerState.STOPPING
        } | self._names_elsewhere
        numbered = (worker_name(self._observed.name, self.role, n) for n in itertools.count())
        names = itertools.chain([heals.name] if heals else [], numbered)
        name = next(name for name in names if name not in taken)
        moment = [self._observed.uid, self.before.incarnations, self.now]
        incarnation = digest([moment, name, list(self._workers)], 8)
        inherits = heals if heals and heals.revision == blueprint.revision else None
        self._workers[incarnation] = Worker(
            name=name,
            incarnation=incarnation,
            revision=blueprint.revision,
            pods=blueprint.pool.pods_per_replica,
            state=WorkerState.CREATING,
            since=self.now,
            failures=inherits.failures if inherits else 0,
            last_failure=inherits.last_failure if inherits else None,
        )
        self._created[incarnation] = CreateWorker(name, incarnation, blueprint, reason)

    def retire(self, worker: Worker, why: str) -> None:
        if self._created.pop(worker.incarnation, None):
            del self._workers[worker.incarnation]
            return
        self.update(worker, state=WorkerState.DRAINING)
        self.events.append(Event("Normal", "Draining", f"Draining {worker.name}: {why}"))

    def give(self, worker: Worker, peer: "PoolPlan", blueprint: Blueprint) -> None:
        """Moves a worker to the other pool, in which `blueprint` describes it.

        A worker that this plan creates simply starts in its new role.
        """
        key = worker.incarnation
        creation = self._created.pop(key, None)
        if creation:
            peer._created[key] = dataclasses.replace(creation, blueprint=blueprint)
        changes = {"revision": blueprint.revision, "assignment": worker.assignment + (not creation)}
        peer._workers[key] = self._workers.pop(key).model_copy(update=changes)
        peer._pods[key] = self._pods.pop(key, [])
        self._names_elsewhere.add(worker.name)

    def new_labels(self) -> list[LabelPod]:
        return [
            LabelPod(pod.name, self.role, worker.revision)
            for worker in self.active
            for pod in self.pods(worker)
            if pod.role != self.role and worker.state is not WorkerState.FAILED
        ]

    def actions(self) -> list[Action]:
        deletions = [action for worker in self.workers for action in self._deletions(worker)]
        return [*deletions, *self._created.values()]

    def _deletions(self, worker: Worker) -> Iterator[DeletePod]:
        if not worker.leaving and worker.state is not WorkerState.FAILED:
            return
        force = worker.state is not WorkerState.DRAINING
        for pod in self.pods(worker):
            kept_for_its_logs = worker.state is WorkerState.FAILED and pod.exit is not None
            if not kept_for_its_logs and (force or not pod.terminating):
                yield DeletePod(pod.name, pod.uid, force)
        creating = (w.incarnation for w in self.before.workers if w.state is WorkerState.CREATING)
        if worker.incarnation in creating:
            for index in sorted(set(range(worker.pods)) - {pod.index for pod in self.pods(worker)}):
                yield DeletePod(pod_name(worker.name, worker.incarnation, index), None, force)
