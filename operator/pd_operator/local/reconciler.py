"""The control loop of a local fleet: it observes the processes, plans, acts and waits."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable

import aiohttp

from pd_operator.api.names import ROLES
from pd_operator.api.status import PDClusterStatus
from pd_operator.autoscale.autoscaler import Autoscaler
from pd_operator.dashboard.registry import ClusterRegistry
from pd_operator.errors import StartError
from pd_operator.local.coordinator import LocalCoordinator
from pd_operator.local.gpus import must_share
from pd_operator.local.manifest_file import ManifestFile
from pd_operator.local.workers import LocalWorkers
from pd_operator.plan.actions import AssignRoles, CreateWorker, DeletePod, LabelPod, Plan
from pd_operator.plan.causes import NEEDS_INTERVENTION
from pd_operator.plan.environment import coordinator_environment
from pd_operator.plan.observed import Observed
from pd_operator.plan.planner import refuse

log = logging.getLogger(__name__)

_BUSY_SECONDS = 0.2
_FIRST_START_TRIES = 3


class LocalReconciler:
    def __init__(
        self,
        manifest_file: ManifestFile,
        coordinator: LocalCoordinator,
        workers: LocalWorkers,
        registry: ClusterRegistry,
        on_first_serving: Callable[[], None],
    ) -> None:
        self._manifest_file = manifest_file
        self._coordinator = coordinator
        self._workers = workers
        self._registry = registry
        self._on_first_serving = on_first_serving
        self._uid = str(uuid.uuid4())
        self._autoscaler = Autoscaler()
        self._status = PDClusterStatus()
        self._refusals: dict[str, str] = {}
        self._has_served = False
        self._rejection: str | None = None

    async def run(self, wake: asyncio.Event) -> None:
        """Runs until it is cancelled. Raises StartError if the fleet cannot come up at all."""
        # Connections are not reused, because a kept one would still lead to a former coordinator.
        connector = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(connector=connector) as session:
            while True:
                wake.clear()
                with self._registry.metrics.reconciling():
                    seconds = await self._reconcile(session)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await wake.wait()

    async def _reconcile(self, session: aiohttp.ClientSession) -> float:
        name, spec, generation = (
            self._manifest_file.name,
            self._manifest_file.spec,
            self._manifest_file.generation,
        )
        environment = coordinator_environment(name, spec)
        coordinators = await self._coordinator.ask(session, environment)
        observed = Observed(
            name=name,
            uid=self._uid,
            generation=generation,
            status=self._status,
            endpoint=self._coordinator.api_url,
            pods=self._workers.observe(coordinators.answers[0]),
            coordinators=coordinators,
            refusals=self._refusals,
        )
        decided = self._autoscaler.plan(spec, observed, time.time())
        if not self._has_served:
            self._check_first_start(decided.status)
        self._report(decided)
        self._status, self._refusals = decided.status, {}

        await self._coordinator.reconcile(environment, spec)
        for action in decided.actions:
            if isinstance(action, CreateWorker):
                await self._create(action)
            elif isinstance(action, DeletePod):
                self._workers.delete(action)
            elif isinstance(action, AssignRoles):
                await self._coordinator.assign(session, action)
            elif isinstance(action, LabelPod):
                self._workers.label(action)
        held = spec.rollout.paused and coordinators.outdated and coordinators.ready == 1
        busy = decided.actions or self._workers.loading or not (coordinators.settled or held)
        return min(decided.wake_seconds, _BUSY_SECONDS) if busy else decided.wake_seconds

    async def _create(self, worker: CreateWorker) -> None:
        if worker.replaces:
            self._registry.metrics.replaced(
                "", self._manifest_file.name, worker.blueprint.role, worker.replaces
            )
        try:
            share_gpus = must_share(self._workers.gpus, self._manifest_file.spec, self._status)
            await self._workers.create(worker, share_gpus)
        except (OSError, ValueError) as error:
            self._refusals[worker.incarnation] = f"cannot start a process: {error}"

    def _check_first_start(self, status: PDClusterStatus) -> None:
        """Gives up on a fleet that has never served, since an error helps more than endless
        retries."""
        for worker in (worker for role in ROLES for worker in status.pool(role).workers):
            failure = worker.last_failure
            if failure and (
                failure.reason in NEEDS_INTERVENTION or worker.failures >= _FIRST_START_TRIES
            ):
                raise StartError(
                    f"{worker.name} cannot start ({failure.reason}): {failure.message}"
                )
        if self._coordinator.problem and self._coordinator.failures >= _FIRST_START_TRIES:
            raise StartError(self._coordinator.problem.message)

    def _with_rejection(self, status: PDClusterStatus) -> PDClusterStatus:
        """Shows a broken file as Kubernetes would. Healing goes on, and its causes come first."""
        name, problem = self._manifest_file.name, self._manifest_file.problem
        if problem and problem != self._rejection:
            self._registry.event("", name, "InvalidSpec", problem, warning=True)
        self._rejection = problem
        if not (problem and status.holds("Available")):
            return status
        observed = Observed(
            name=name, uid=self._uid, generation=status.observed_generation, status=status
        )
        return refuse(observed, problem, time.time()).status

    def _report(self, decided: Plan) -> None:
        name, status = self._manifest_file.name, decided.status
        for event in decided.events:
            warning = event.type == "Warning"
            self._registry.event("", name, event.reason, event.message, warning=warning)
            if warning:
                log.warning("%s (%s)", event.message, event.reason)
            elif event.reason != "WorkerReady":  # A worker logs that it is ready by itself.
                log.info("%s", event.message)
        coordinators = {"coordinator": self._coordinator.admin_url}
        shown = self._with_rejection(status)
        self._registry.publish(
            "", name, spec=self._manifest_file.spec, status=shown, coordinators=coordinators
        )

        applied = status.observed_generation == self._status.observed_generation
        if status.holds("Ready") and not (applied and self._status.holds("Ready")):
            log.info("Everything is as specified in generation %d", status.observed_generation)
        if status.holds("Available") and not self._has_served:
            self._has_served = True
            self._on_first_serving()
