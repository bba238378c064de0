"""Moves each worker through its states, and replaces the workers that fail.

Invariants:
- Whatever ends one of a worker's pods ends all of them.
- A replacement has the failed worker's revision, if that is the target or the stable one. So a
  failure does not advance a paused or broken rollout.
- A worker counts as lost only if the coordinators say so. Lost workers whose pods still run are
  replaced one at a time in each pool, but a replacement that finds no node delays the next one only
  briefly.
- A worker has `startupSeconds` to load, not counting any time that it waits for a node.
- A worker that stays partly scheduled is deleted, which frees the nodes that it holds.
"""

from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import Problem, Worker, WorkerState
from pd_operator.plan import warnings
from pd_operator.plan.actions import Event
from pd_operator.plan.capacity import is_stuck_unscheduled
from pd_operator.plan.causes import NEEDS_A_NEW_SPEC, root_cause
from pd_operator.plan.observed import Observed, Pod
from pd_operator.plan.pool import PoolPlan
from pd_operator.plan.views import CoordinatorViews

CREATE_SECONDS = 30
"""How long requested pods may take to appear."""
GANG_SECONDS = 90
"""How long a partly scheduled worker waits for its other pods. Jitter adds up to a third."""
STARTUP_MARGIN_SECONDS = 10
"""The operator waits this much longer, so that the engine's more specific timeout is reported."""
STEADY_SECONDS = 30
"""A worker that was ready for this long starts its back-off from the beginning."""
MAX_BACKOFF_SECONDS = 300


class Healer:
    def __init__(
        self, pool: PoolPlan, spec: PDClusterSpec, observed: Observed, views: CoordinatorViews
    ) -> None:
        self._pool = pool
        self._now = pool.now
        self._spec = spec
        self._refusals = observed.refusals
        self._retries = observed.retries
        self._views = views

    def heal(self) -> None:
        for worker in self._pool.active:
            if worker.state is not WorkerState.FAILED:
                self._follow(worker)
        self._fail_lost_workers()
        for worker in self._pool.workers:
            if worker.state is WorkerState.FAILED and self._may_retry(worker):
                stopped = self._pool.update(worker, state=WorkerState.STOPPING)
                self._replace(stopped, worker.last_failure.reason if worker.last_failure else None)
            elif worker.state is WorkerState.DRAINING and self._drain_is_stuck(worker):
                self._pool.update(worker, state=WorkerState.STOPPING)

    def _follow(self, worker: Worker) -> None:
        pods = self._pool.pods(worker)
        if why := self._reason_for_leaving(worker, pods):
            # The worker has served since its last failure, so its replacement starts with no
            # back-off.
            if worker.served:
                worker = self._pool.update(worker, failures=0, last_failure=None)
            self._pool.retire(worker, why)
            self._replace(worker, "Deleted")
        elif problem := root_cause(pods) or self._overdue(worker, pods):
            self._fail(worker, problem)
        else:
            self._advance(worker, pods)

    def _reason_for_leaving(self, worker: Worker, pods: list[Pod]) -> str | None:
        """Says why the worker is leaving if someone else ended it, which does not count as a
        failure."""
        if any(pod.terminating for pod in pods):
            return "a pod of it is being deleted"
        if len(pods) < worker.pods and worker.state is not WorkerState.CREATING:
            return "a pod of it has gone"
        ends = [pod.exit.code for pod in pods if pod.exit]
        drained = worker.ready and set(ends) == {0}
        if drained or (not ends and self._views.state(worker) == "Draining"):
            return "it stopped taking work"
        return None

    def _overdue(self, worker: Worker, pods: list[Pod]) -> Problem | None:
        age = self._now - worker.since
        if worker.state is WorkerState.CREATING and len(pods) < worker.pods:
            if refusal := self._refusals.get(worker.incarnation):
                return Problem(reason="CreateFailed", message=refusal)
            if age >= CREATE_SECONDS and self._views.state(worker) != "Ready":
                message = self._retries.get(worker.incarnation, "its pods never appeared")
                return Problem(reason="CreateFailed", message=message)
        placed = sum(pod.scheduled for pod in pods)
        if worker.state is not WorkerState.STARTING or placed > worker.scheduled_pods:
            return None

        # The jitter keeps two partly scheduled workers from being deleted and recreated at the same
        # moment, which would leave them blocking each other again.
        gang_seconds = GANG_SECONDS * (1 + sum(worker.incarnation.encode()) % 32 / 96)
        if 0 < placed < worker.pods and age >= gang_seconds:
            why = f": {worker.problem.message}" if worker.problem else ""
            message = f"only {placed} of its {worker.pods} pods found a node{why}"
            return Problem(reason="Unschedulable", message=message)

        # A pod that waits for a node or an image is not timed out. Kubernetes keeps retrying it,
        # and a new pod would wait for the same thing.
        explained = placed < worker.pods or any(pod.waiting for pod in pods)
        began = max(pod.started_at or worker.since for pod in pods)
        blueprint = self._pool.blueprint(worker.revision) or self._pool.target
        limit = blueprint.timeouts.startup_seconds
        loading = not explained and not self._has_loaded(worker, pods)
        if loading and self._now - began >= limit + STARTUP_MARGIN_SECONDS:
            message = (
                f"not ready after {limit:g} s; raise timeouts.startupSeconds if it needs longer"
            )
            return Problem(reason="StartupTimeout", message=message)
        return None

    def _has_loaded(self, worker: Worker, pods: list[Pod]) -> bool:
        return self._views.state(worker) == "Ready" or all(pod.ready for pod in pods)

    def _advance(self, worker: Worker, pods: list[Pod]) -> None:
        state, views = worker.state, self._views
        if state is WorkerState.CREATING and len(pods) >= worker.pods:
            state = WorkerState.STARTING
        if state is WorkerState.STARTING and self._has_loaded(worker, pods):
            state = WorkerState.JOINING
        if state is WorkerState.JOINING and views.ready_everywhere(worker, self._pool.role):
            state = WorkerState.READY
        if state is WorkerState.LOST and views.state(worker) == "Ready":
            state = WorkerState.READY
        if state is WorkerState.READY and views.lost_seconds(worker) is not None:
            state = WorkerState.LOST
            self._warn("WorkerLost", f"{worker.name}: no coordinator hears from it")

        problem = next((pod.waiting for pod in pods if pod.waiting), None)
        if state is WorkerState.CREATING and (cause := self._retries.get(worker.incarnation)):
            problem = Problem(reason="CreateFailed", message=f"{cause}; trying again")
        if problem and (worker.problem is None or worker.problem.reason != problem.reason):
            self._warn(problem.reason, f"{worker.name}: {problem.message}")
        if state is WorkerState.READY and not worker.ready:
            self._pool.events.append(Event("Normal", "WorkerReady", f"{worker.name} is ready"))
        view = views.of(worker)
        fingerprint = worker.fingerprint or (view.fingerprint if view else None)
        warned = warnings.accumulate(worker, view)
        for warning in warned[len(worker.warnings) :]:
            self._warn(warning.reason, f"{worker.name}: {warning.message}")
        placed = sum(pod.scheduled for pod in pods)
        progressed = state is WorkerState.STARTING and placed > worker.scheduled_pods
        self._pool.update(
            worker,
            state=state,
            since=self._now if progressed else worker.since,
            scheduled_pods=placed,
            problem=problem,
            fingerprint=fingerprint,
            kernels=(view.kernels if view else None) or worker.kernels,
            warnings=warned,
        )

    def _fail_lost_workers(self) -> None:
        """Fails the workers that have been lost for `replaceSeconds`.

        Those whose pods still run are failed one at a time, each after the previous replacement has
        served. If all workers seem lost, the cause may lie elsewhere, such as in the network.
        """
        for worker in self._pool.active:
            if not self._lost_too_long(worker):
                continue
            running = all(pod.ready for pod in self._pool.pods(worker))
            if not running or not self._awaits_a_replacement(worker):
                seconds = self._spec.timeouts.replace_seconds
                message = f"lost to every coordinator for {seconds:g} s"
                self._fail(worker, Problem(reason="WorkerLost", message=message))

    def _awaits_a_replacement(self, worker: Worker) -> bool:
        """Whether this lost worker must wait until another lost worker's replacement has served.

        A worker that is itself such a replacement never waits. Nor does one wait for a replacement
        that is stuck without a node, since that may need this worker's node.
        """
        return not _replaces_a_lost_worker(worker) and any(
            _replaces_a_lost_worker(other) and not is_stuck_unscheduled(other, self._now)
            for other in self._pool.active
        )

    def _lost_too_long(self, worker: Worker) -> bool:
        if worker.state in (WorkerState.FAILED, WorkerState.CREATING):
            return False
        seconds = self._views.lost_seconds(worker)
        if seconds is not None and self._views.of(worker) is None:
            expected = worker.state in (WorkerState.JOINING, WorkerState.LOST)
            seconds = min(seconds, self._now - worker.since) if expected else None
        return seconds is not None and seconds >= self._spec.timeouts.replace_seconds

    def _drain_is_stuck(self, worker: Worker) -> bool:
        """Whether to delete a draining worker by force.

        On a dead node, it would terminate for ever.
        """
        grace = max(b.grace_seconds for b in (self._pool.target, self._pool.stable) if b)
        return self._now - worker.since >= grace or self._lost_too_long(worker)

    def _fail(self, worker: Worker, problem: Problem) -> None:
        steady = worker.state is WorkerState.LOST or self._now - worker.since >= STEADY_SECONDS
        failures = 1 if worker.served and steady else worker.failures + 1
        delay = _backoff_seconds(failures, worker.served)
        self._pool.update(
            worker,
            state=WorkerState.FAILED,
            problem=None,
            failures=failures,
            last_failure=problem,
            retry_at=None if problem.reason in NEEDS_A_NEW_SPEC else round(self._now + delay, 3),
        )
        self._warn(problem.reason, f"{worker.name}: {problem.message}")

    def _may_retry(self, worker: Worker) -> bool:
        """A worker that is never retried by itself is started again once a user deletes its pods."""
        if worker.retry_at is None:
            return not self._pool.pods(worker)
        return self._now >= worker.retry_at

    def _replace(self, worker: Worker, reason: str | None) -> None:
        pool = self._pool
        fallback = pool.fallback if self._spec.rollout.paused else None
        pool.add(pool.blueprint(worker.revision) or fallback or pool.target, worker, reason)

    def _warn(self, reason: str, message: str) -> None:
        self._pool.events.append(Event("Warning", reason, message))


def _backoff_seconds(failures: int, served: bool) -> float:
    """The back-off is short for a worker that has served, since it is known to be able to start."""
    if served:
        return min(failures - 1, 5)
    return float(min(2 ** min(failures, 16), MAX_BACKOFF_SECONDS))


def _replaces_a_lost_worker(worker: Worker) -> bool:
    failure = worker.last_failure
    return not worker.served and failure is not None and failure.reason == "WorkerLost"
