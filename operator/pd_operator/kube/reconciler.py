"""The reconciliation of one PDCluster: read what exists, plan, store the status, then act.

Events only wake it. The planner's memory is the status. What is kept here between rounds (the
coordinators' last answers, refused creations, the Secret's key, the autoscaler's recent history) does
not outlive the process.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp

from pd_admin.assignments import SignedAssignments
from pd_operator.api import names
from pd_operator.api.manifest import ManifestError, parse_spec
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus
from pd_operator.autoscale.autoscaler import Autoscaler
from pd_operator.dashboard.registry import ClusterRegistry
from pd_operator.kube import kinds, object_status
from pd_operator.kube.build.coordinator import coordinator_revision
from pd_operator.kube.build.owner import Owner, controller_uid
from pd_operator.kube.children import ChildError, Children
from pd_operator.kube.client import ApiError, KubeClient, in_cluster
from pd_operator.kube.cordons import Cordons
from pd_operator.kube.creator import Creator
from pd_operator.kube.executor import Executor
from pd_operator.kube.kinds import Object
from pd_operator.kube.object_status import is_coming_or_going
from pd_operator.kube.poller import CoordinatorPoller, admin_url
from pd_operator.kube.secret import LinkSecret
from pd_operator.kube.store import Store
from pd_operator.kube.watch import Watcher
from pd_operator.kube.writer import OutdatedError, Writer
from pd_operator.plan import planner
from pd_operator.plan.actions import AssignRoles
from pd_operator.plan.observed import Coordinators, Observed

log = logging.getLogger(__name__)

DEBOUNCE_SECONDS = 0.05
"""The pause between rounds, so that a burst of events causes only one round."""
IDLE_SECONDS = 30
MAX_BACKOFF_SECONDS = 15
UPGRADE_SECONDS = 120
"""How long an unedited spec may be unreadable before that is reported. During an upgrade, the new
CRD fills in defaults that the old operator does not know, until the new operator takes over."""


@dataclass(frozen=True, kw_only=True)
class OperatorContext:
    """What all reconcilers share."""

    client: KubeClient
    store: Store
    watcher: Watcher
    cordons: Cordons
    http: aiohttp.ClientSession
    registry: ClusterRegistry
    engine_images: Mapping[str, str]
    operator_namespace: str | None
    leading: Callable[[], bool]


class Reconciler:
    def __init__(self, context: OperatorContext, owner: Owner) -> None:
        self.owner = owner
        self._context = context
        self._key = (owner.namespace, owner.name)
        self._log_fields = {"namespace": owner.namespace, "cluster": owner.name}
        self._woken = asyncio.Event()
        self._poller = CoordinatorPoller(context.client, context.http, self.wake)
        self._secret = LinkSecret(context.client, owner)
        self._children = Children(context.client, context.store, owner, context.operator_namespace)
        self._autoscaler = Autoscaler()
        self._creator = Creator(context.client, owner, self.wake)
        self._executor = Executor(
            owner, self._children, context.registry.metrics, self._creator, self._assign
        )
        self._spec_parsed_at = time.monotonic()
        self._needs_relist = False
        """This is set when a call failed, because it may have had an effect that the store lacks."""

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        failures = 0
        with contextlib.closing(self._poller):
            while True:
                self._woken.clear()
                seconds = await self._guarded_round()
                failures = failures + 1 if seconds is None else 0
                await asyncio.sleep(
                    min(DEBOUNCE_SECONDS * 2 ** min(failures, 10), MAX_BACKOFF_SECONDS)
                )
                if seconds is not None and not await self._woken_within(seconds):
                    # No event has arrived, so the next round waits for fresh answers from the
                    # coordinators.
                    self._ask_coordinators()
                    await self._woken_within(IDLE_SECONDS)

    async def _woken_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), seconds)
        return self._woken.is_set()

    def _ask_coordinators(self) -> None:
        if self._context.leading():
            self._poller.refresh(self._running_coordinators())

    def _assign(self, action: AssignRoles) -> None:
        signed = SignedAssignments.of(action.assignments, self._secret.key)
        self._poller.assign(self._running_coordinators(), signed)

    async def _guarded_round(self) -> float | None:
        """Runs one round. Returns the seconds until the next is due, or None if this one failed."""
        try:
            with self._context.registry.metrics.reconciling():
                try:
                    return await self._round()
                except OutdatedError:
                    return None
                except ApiError as error:
                    self._needs_relist = True
                    if error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                        return None  # Someone else changed the object first.
                    raise
        except ApiError as error:
            log.warning("Reconciliation failed: %s", error, extra=self._log_fields)
            await asyncio.sleep(error.retry_seconds)
        except Exception:  # An error in one cluster must not stop the others.
            self._needs_relist = True
            log.exception("Reconciliation failed", extra=self._log_fields)
        return None

    async def _round(self) -> float:
        context = self._context
        if self._needs_relist or self.owner.namespace in context.watcher.forbidden:
            await context.watcher.list_one(self._key)
            self._needs_relist = False
        if context.leading() and self._poller.age() > IDLE_SECONDS * 2:
            # The first plan waits for the coordinators' answers, so that they do not count as
            # silent.
            await self._poller.poll(self._running_coordinators())
        cluster = context.store.get(self._key, kinds.CLUSTER, self.owner.name)
        if (
            cluster is None
            or Owner.of(cluster) != self.owner
            or object_status.is_terminating(cluster)
        ):
            return IDLE_SECONDS
        writer = Writer(context.client, context.store, cluster, context.leading)
        status = PDClusterStatus.model_validate(cluster.get("status", {}))
        try:
            spec = parse_spec(cluster.get("spec", {}))
        except ManifestError as error:
            self._publish(None, status)
            unedited = cluster["metadata"]["generation"] == status.observed_generation
            if unedited and time.monotonic() - self._spec_parsed_at < UPGRADE_SECONDS:
                return MAX_BACKOFF_SECONDS
            return await self._refuse(writer, cluster, status, "InvalidSpec", str(error))
        self._spec_parsed_at = time.monotonic()
        self._publish(spec, status)
        if not context.leading():
            return IDLE_SECONDS
        try:
            key_id = await self._secret.ensure(writer)
        except (ChildError, ApiError) as error:
            if isinstance(error, ApiError) and not error.refused:
                raise
            reason = error.problem.reason if isinstance(error, ChildError) else "CreateFailed"
            return await self._refuse(writer, cluster, status, reason, str(error))

        await self._executor.adopt_pods(writer, self._pods(), key_id)
        endpoint = self.owner.endpoint(spec.coordinator.scheme)
        observed = self._observe(cluster, status, self._coordinators(spec, key_id), endpoint)
        plan = self._autoscaler.plan(spec, observed, time.time())
        await self._executor.carry_out(writer, plan, status, self._pods(), key_id)
        problem = self._children.problem
        sees_cordons = context.cordons.nodes is not None
        await self._children.sync(writer, spec, plan.status, key_id, sees_cordons)
        if self._children.problem != problem:
            self.wake()
        await self._executor.delete_overdue_coordinators(writer, self._pods())
        await self._creator.sync_groups(writer, self._pods())
        # Frequent events keep the timer in `run` from firing, so the poll is started here too.
        if self._poller.age() >= plan.wake_seconds:
            self._ask_coordinators()
        return plan.wake_seconds - self._poller.age()

    async def _refuse(
        self, writer: Writer, cluster: Object, status: PDClusterStatus, reason: str, message: str
    ) -> float:
        if self._context.leading():
            endpoint = status.endpoint or self.owner.endpoint("http")
            observed = self._observe(cluster, status, Coordinators(), endpoint)
            plan = planner.refuse(observed, message, time.time(), reason)
            await self._executor.carry_out(writer, plan, status, pods=[], key_id="")
        return MAX_BACKOFF_SECONDS

    def _observe(
        self, cluster: Object, status: PDClusterStatus, coordinators: Coordinators, endpoint: str
    ) -> Observed:
        ours = (pod for pod in self._pods() if controller_uid(pod) == self.owner.uid)
        cordoned = self._context.cordons.nodes or ()
        pods = (object_status.worker_pod(pod, time.time(), cordoned) for pod in ours)
        pools = {role: self._children.pool(role) for role in names.ROLES}
        return Observed(
            name=self.owner.name,
            uid=self.owner.uid,
            generation=cluster["metadata"]["generation"],
            status=status,
            endpoint=endpoint,
            pods=list(filter(None, pods)),
            coordinators=coordinators,
            pool_replicas={role: pool["spec"]["replicas"] for role, pool in pools.items() if pool},
            engine_images=self._context.engine_images,
            refusals=dict(self._creator.refusals),
            retries=self._creator.retries,
        )

    def _coordinators(self, spec: PDClusterSpec, key_id: str) -> Coordinators:
        deployment = self._children.get(kinds.DEPLOYMENT, self.owner.coordinator)
        pods, revision = self._children.coordinator_pods(), coordinator_revision(spec, key_id)
        problem = self._children.problem
        return Coordinators(
            ready=sum(
                object_status.is_ready(pod) and not object_status.is_terminating(pod)
                for pod in pods
            ),
            settled=problem is None
            and object_status.coordinators_settled(
                deployment, pods, spec.coordinator.replicas, revision
            ),
            outdated=object_status.coordinators_outdated(deployment, pods, revision),
            problem=problem or object_status.coordinators_problem(deployment, pods),
            answers=self._poller.answers(self._running_coordinators()),
        )

    def _publish(self, spec: PDClusterSpec | None, status: PDClusterStatus) -> None:
        reachable = self._running_coordinators() if in_cluster() else []
        self._context.registry.publish(
            *self._key,
            spec=spec,
            status=status,
            coordinators={pod["metadata"]["name"]: admin_url(pod) for pod in reachable},
            passing={
                p["metadata"]["name"] for p in reachable if is_coming_or_going(p, time.time())
            },
            in_reach=in_cluster(),
        )

    def _pods(self) -> list[Object]:
        return self._context.store.all(self._key, kinds.POD)

    def _running_coordinators(self) -> list[Object]:
        return list(filter(object_status.is_running, self._children.coordinator_pods()))
