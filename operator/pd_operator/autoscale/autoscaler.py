"""Sizes the pools of one PDCluster, and then has the planner bring them to those sizes."""

from collections.abc import Iterator
from dataclasses import replace

from pd_admin.fleet import FleetView
from pd_operator.api.names import ROLES, Role, pool_name
from pd_operator.api.spec import Autoscaling, PDClusterSpec
from pd_operator.api.status import AutoscalingStatus, PoolDecision, WorkerState
from pd_operator.autoscale.forecast import Forecast, Sizes
from pd_operator.autoscale.memory import RecentNeeds, ScaleWatch, StartupTimes, TrafficHistory
from pd_operator.autoscale.sizing import Sizing, decision
from pd_operator.plan import planner
from pd_operator.plan.actions import Event, Plan, ScalePool
from pd_operator.plan.fleet import combine
from pd_operator.plan.observed import Observed

REPORT_SECONDS = 15
"""While the decisions stay the same, their figures are refreshed this often, to limit writes."""
FORGET_SECONDS = 120
"""After this long without a plan, as when another operator led, what it remembers is out of date."""
ASLEEP_POLL_SECONDS = 1
REBALANCE_SECONDS = 10
"""The least time between two moves of GPUs from one pool to the other."""
MAX_REBALANCE_SECONDS = 600
"""A start-up time includes any wait for a node, so it can be very long."""
_STARTING = (WorkerState.CREATING, WorkerState.STARTING, WorkerState.JOINING)


class Autoscaler:
    """A shell keeps one for each PDCluster, and calls it in place of the planner."""

    def __init__(self) -> None:
        self._run: _Run | None = None

    def plan(self, spec: PDClusterSpec, observed: Observed, now: float) -> Plan:
        targets, status, events = spec.autoscaling, None, []
        applies = targets is not None and targets.mode == "Apply"
        if targets is None:
            self._run = None
        else:
            if self._run is None or not 0 <= now - self._run.planned_at <= FORGET_SECONDS:
                self._run = _Run(observed, now)
            status = self._run.decide(spec, targets, observed, now)
            events = list(_events(observed, status, applies))

        sizes: Sizes = {}
        unpinned = [role for role in ROLES if spec.pool(role).replicas is None]
        if status and applies:
            sizes = {role: status.pool(role).desired_replicas for role in unpinned}
        elif observed.status.autoscaling and observed.status.autoscaling.asleep:
            # From now on no request would wake the fleet, so it must not be left at zero.
            sizes = {role: max(1, _size(observed, role)) for role in unpinned}
        plan = planner.plan(
            spec, replace(observed, pool_replicas={**observed.pool_replicas, **sizes}), now
        )
        if self._run:
            self._run.planned(plan, observed)
        scaling = [
            ScalePool(role, size)
            for role, size in sizes.items()
            if observed.pool_replicas.get(role, size) != size
        ]
        asleep = status is not None and status.asleep
        return Plan(
            plan.status.model_copy(update={"autoscaling": status}),
            [*scaling, *plan.actions],
            [*events, *plan.events],
            min(plan.wake_seconds, ASLEEP_POLL_SECONDS) if asleep else plan.wake_seconds,
        )


class _Run:
    """One unbroken stretch of autoscaling.

    It begins as if the present sizes had just been needed, so that a restart shrinks nothing.
    """

    def __init__(self, observed: Observed, now: float) -> None:
        self.planned_at = self._active_at = now
        self._reported_at = self._rebalanced_at = float("-inf")
        self._needs = {role: RecentNeeds() for role in ROLES}
        self._scales = {role: ScaleWatch() for role in ROLES}
        self._traffic = TrafficHistory()
        self._startups: dict[Role, StartupTimes] = {}
        before = observed.status.autoscaling
        for role in ROLES:
            was = before.pool(role) if before else None
            self._startups[role] = StartupTimes(was.startup_seconds if was else None)
            self._needs[role].add(_size(observed, role), now)
            if was and was.cause == "ScaledByHand":
                self._scales[role].changed_at = now
        self._is_new = True

    def decide(
        self, spec: PDClusterSpec, targets: Autoscaling, observed: Observed, now: float
    ) -> AutoscalingStatus:
        self.planned_at = now
        answers = observed.coordinators.answers
        fleet, missing = combine(answers), _missing(observed)
        fixed = dict(self._set_by_people(spec, targets, observed, now))
        load = self._traffic.extend(answers, fleet.load, now) if fleet.load else None
        remembered = fleet.model_copy(update={"load": load})
        forecast = Forecast.of(spec, targets, remembered, self._startup_seconds())
        asleep = spec.may_sleep and self._sleeps(targets, observed, fleet, missing, now)
        if asleep:
            decisions = {role: fixed.get(role) or _asleep(targets, role) for role in ROLES}
        else:
            present = self._present(targets, observed)
            decisions = Sizing(
                spec=spec,
                targets=targets,
                status=observed.status,
                forecast=forecast,
                missing=missing,
                present=present,
                fixed=fixed,
                needs=self._needs,
                switches=_switches(observed),
                may_rebalance=self._may_rebalance(observed, now),
                now=now,
            ).decide()
            changes = [decisions[role].desired_replicas - present[role] for role in ROLES]
            if min(changes) < 0 < max(changes):
                self._rebalanced_at = now
            if observed.status.autoscaling and observed.status.autoscaling.asleep:
                decisions = {role: fixed.get(role) or _woken(decisions[role]) for role in ROLES}

        for role, pool in forecast.pools.items():
            busy = round(pool.busy_workers, 2) if pool else None
            figures = {"busy_workers": busy, "startup_seconds": self._startups[role].seconds}
            decisions[role] = decisions[role].model_copy(update=figures)
        first, inter = targets.time_to_first_token_seconds, targets.inter_token_seconds
        attainment = fleet.load.attainment(first, inter) if fleet.load else None
        status = AutoscalingStatus(
            prefill=decisions["prefill"],
            decode=decisions["decode"],
            attainment=None if attainment is None else round(attainment, 4),
            asleep=asleep,
        )
        return self._reported(status, observed, now)

    def planned(self, plan: Plan, observed: Observed) -> None:
        self._is_new = False
        for role in ROLES:
            pool = plan.status.pool(role)
            self._startups[role].watch(pool)
            self._scales[role].planned(pool.desired_replicas, observed.pool_replicas.get(role))

    def _present(self, targets: Autoscaling, observed: Observed) -> Sizes:
        before = observed.status.autoscaling
        if targets.mode == "Recommend" and before:
            return {role: before.pool(role).desired_replicas for role in ROLES}
        if self._is_new:
            return {role: _size(observed, role) for role in ROLES}
        return {role: observed.status.pool(role).desired_replicas for role in ROLES}

    def _set_by_people(
        self, spec: PDClusterSpec, targets: Autoscaling, observed: Observed, now: float
    ) -> Iterator[tuple[Role, PoolDecision]]:
        delay = targets.scale_down_seconds
        for role in ROLES:
            scale, replicas = self._scales[role], observed.pool_replicas.get(role)
            scale.see(replicas, now)
            if (pinned := spec.pool(role).replicas) is not None:
                scale.changed_at = None
                self._needs[role].add(pinned, now)
                yield role, decision(pinned, "Pinned", f"the spec pins the pool to {pinned}")
            elif targets.mode == "Recommend":
                scale.changed_at = None
            elif replicas is not None and scale.changed_at and now - scale.changed_at < delay:
                reason = (
                    f"somebody scaled PDPool {pool_name(observed.name, role)} to {replicas}, which "
                    f"stays for {delay:g} s; set spec.{role}.replicas to keep it"
                )
                yield role, decision(replicas, "ScaledByHand", reason)

    def _sleeps(
        self,
        targets: Autoscaling,
        observed: Observed,
        fleet: FleetView,
        missing: str | None,
        now: float,
    ) -> bool:
        # A request may have come and gone since the last plan, if it was refused or served alone.
        lately = fleet.load.traffic.requests[-2 * ASLEEP_POLL_SECONDS :] if fleet.load else []
        if fleet.requests.queued or fleet.requests.active or any(lately):
            self._active_at = now
            return False
        if observed.status.autoscaling and observed.status.autoscaling.asleep:
            return True
        # Time that workers spend starting is not idle time, or a slow start might never end.
        if _is_starting(observed):
            self._active_at = now
        if missing or fleet.load is None:
            return False
        return min(fleet.load.idle_seconds, now - self._active_at) >= targets.idle_seconds

    def _startup_seconds(self) -> int:
        return max(startup.seconds or 0 for startup in self._startups.values())

    def _may_rebalance(self, observed: Observed, now: float) -> bool:
        """Without role switching, a GPU that changes pool does nothing for a whole start-up."""
        waited = now - self._rebalanced_at
        if _switches(observed):
            return waited >= REBALANCE_SECONDS
        settled = waited >= REBALANCE_SECONDS + 2 * self._startup_seconds()
        return waited >= MAX_REBALANCE_SECONDS or (settled and not _is_starting(observed))

    def _reported(
        self, status: AutoscalingStatus, observed: Observed, now: float
    ) -> AutoscalingStatus:
        before = observed.status.autoscaling
        unedited = observed.generation == observed.status.observed_generation
        is_fresh = unedited and now - self._reported_at < REPORT_SECONDS
        if before and is_fresh and _outline(before) == _outline(status):
            return before
        self._reported_at = now
        return status


def _size(observed: Observed, role: Role) -> int:
    """The two differ if an operator died between storing a size and scaling the PDPool."""
    return max(observed.status.pool(role).desired_replicas, observed.pool_replicas.get(role, 0))


def _is_starting(observed: Observed) -> bool:
    """Whether some worker is on its way to being ready, and has met no trouble."""
    workers = (worker for role in ROLES for worker in observed.status.pool(role).workers)
    return any(w.state in _STARTING and not w.problem and not w.failures for w in workers)


def _switches(observed: Observed) -> bool:
    switching = observed.status.role_switching
    return switching is not None and switching.possible


def _missing(observed: Observed) -> str | None:
    answers = observed.coordinators.answers
    if not any(answers):
        return "no coordinator answers"
    if silent := sum(answer is None or answer.load is None for answer in answers):
        return f"the load on {silent} of the {len(answers)} coordinators is unknown"
    return None


def _asleep(targets: Autoscaling, role: Role) -> PoolDecision:
    size = targets.bounds(role).min_replicas
    reason = f"there has been no request for {targets.idle_seconds:g} s, and minReplicas is {size}"
    return decision(size, "Asleep", reason)


def _woken(sized: PoolDecision) -> PoolDecision:
    return decision(sized.desired_replicas, "Woken", "the fleet was asleep, and is wanted again")


def _outline(status: AutoscalingStatus) -> object:
    pools = [(status.pool(role).desired_replicas, status.pool(role).cause) for role in ROLES]
    return pools, status.asleep, status.attainment is None


def _events(observed: Observed, status: AutoscalingStatus, applies: bool) -> Iterator[Event]:
    before = observed.status.autoscaling
    for role in ROLES:
        pool, was = status.pool(role), before.pool(role) if before else None
        size = (was if was and not applies else observed.status.pool(role)).desired_replicas
        if pool.cause in ("TargetUnreachable", "ScaledByHand"):
            if was is None or was.cause != pool.cause:
                yield Event("Warning", pool.cause, f"The {role} pool: {pool.reason}")
            if pool.cause == "ScaledByHand":
                continue
        if pool.cause != "Pinned" and pool.desired_replicas != size:
            reason, verb = ("Autoscaled", "goes") if applies else ("Recommended", "should go")
            change = f"The {role} pool {verb} from {size} to {pool.desired_replicas}"
            yield Event("Normal", reason, f"{change}. {pool.reason}")
