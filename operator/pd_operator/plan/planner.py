"""Reconciles one PDCluster: from its spec and what exists, it decides what to do and to report.

Each plan heals both pools, moves workers between them, retires the old workers that a rollout can
spare, brings both pools to size, and builds the status, in that order. The module of each step states
its invariants.
"""

from collections.abc import Iterator, Sequence

from pd_operator.api.names import ROLES
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import ConditionType, PDClusterStatus, WorkerState
from pd_operator.plan import capacity, conditions, evacuation, report, rollout, scaling, switching
from pd_operator.plan.actions import Event, Plan, ScalePool
from pd_operator.plan.blueprint import Blueprint, model_source
from pd_operator.plan.budget import RolloutBudget
from pd_operator.plan.healing import Healer
from pd_operator.plan.observed import Observed
from pd_operator.plan.pairing import Pairing
from pd_operator.plan.pool import PoolPlan
from pd_operator.plan.views import CoordinatorViews

SETTLED_WAKE_SECONDS = 5
_REFUSED: dict[ConditionType, bool] = {"Ready": False, "Progressing": False, "Degraded": True}


def plan(spec: PDClusterSpec, observed: Observed, now: float) -> Plan:
    now = round(now, 3)  # Status stores milliseconds, and must compare equal when it is read back.
    views = CoordinatorViews(observed.coordinators)
    pins = _pins(spec, observed, views)
    by_role = {role: PoolPlan(role, spec, observed, pins, now) for role in ROLES}
    pools = list(by_role.values())
    pairing = Pairing(by_role, views, spec.routing.disaggregation == "Adaptive")

    for pool in pools:
        Healer(pool, spec, observed, views).heal()
        switching.follow(pool, views)
    role_switching = switching.evaluate(spec, pools, views, observed.status.role_switching)
    if not _pod_list_is_stale(pools, views):
        for pool in pools:
            if role_switching and role_switching.possible:
                switching.rebalance(pool, pairing, views)
            if spec.role_switching:
                switching.cover(pool, pairing, views)
        _roll_and_resize(spec, pools, pairing, views)

    status = report.cluster_status(spec, observed, pins, by_role, pairing, views, now)
    status = status.model_copy(update={"role_switching": role_switching})
    actions = [
        *switching.assignments(pools, views),
        *_pin_pools(spec, observed),
        *(action for pool in pools for action in pool.new_labels()),
        *(action for pool in pools for action in pool.actions()),
    ]
    events = [
        *(e for pool in pools for e in pool.events),
        *report.change_events(observed, status, actions),
    ]
    return Plan(status, actions, events, _wake_seconds(spec, pools, now))


def refuse(observed: Observed, message: str, now: float, reason: str = "InvalidSpec") -> Plan:
    """Reports a spec that cannot be read or applied, and leaves the fleet as it is."""
    before = observed.status
    said = {
        kind: conditions.record(
            kind, conditions.ConditionValue(holds, reason, message), observed, now
        )
        for kind, holds in _REFUSED.items()
    }
    kept = [condition for condition in before.conditions if condition.type not in said]
    status = before.model_copy(
        update={"observed_generation": observed.generation, "conditions": [*kept, *said.values()]}
    )
    events = [] if status == before else [Event("Warning", reason, message)]
    return Plan(status, [], events, SETTLED_WAKE_SECONDS)


def _pod_list_is_stale(pools: Sequence[PoolPlan], views: CoordinatorViews) -> bool:
    """Whether a coordinator reports a ready worker whose pods have not been observed yet.

    The observation is then too old to decide which workers can be spared.
    """
    return any(
        worker.state is WorkerState.CREATING and views.state(worker) == "Ready"
        for pool in pools
        for worker in pool.active
    )


def _roll_and_resize(
    spec: PDClusterSpec, pools: Sequence[PoolPlan], pairing: Pairing, views: CoordinatorViews
) -> None:
    for pool in pools:
        rollout.retire_abandoned(pool, spec.rollout.paused)
        capacity.choose_in_place(pool, spec.pool(pool.role).rollout)
    budgets = {
        r.role: RolloutBudget.of(spec.pool(r.role).rollout, r.desired, r.in_place) for r in pools
    }
    # Decode goes first, because the last old prefill worker may go only after the old decode
    # workers.
    decode_first = [pool for pool in pools[::-1] if not evacuation.evacuate(pool, spec, views)]
    if spec.rollout.paused:
        for pool in decode_first:
            scaling.resize_paused(pool, pairing, budgets)
        return
    for pool in decode_first:
        rollout.retire_old(pool, pairing, budgets, views)
    for pool in decode_first:
        scaling.resize(pool, pairing, budgets, views)


def _pins(spec: PDClusterSpec, observed: Observed, views: CoordinatorViews) -> PDClusterStatus:
    """Pins the images and the model's commit, so that a replacement matches the existing workers."""
    before, source = observed.status, model_source(spec.model)
    commits = [before.model_revision] if before.model_source == source else []
    for role in ROLES:
        stable = Blueprint.loads(before.pool(role).stable_blueprint)
        if stable and model_source(stable.model) == source:
            commits.append(stable.pinned_model_revision)
    if not any(commits):
        current = {Blueprint.of(spec, role, before).revision for role in ROLES}
        commits = [m.model_revision for m in views.fleet.workers if m.revision in current]
    return PDClusterStatus(
        engine_images={**observed.engine_images, **before.engine_images},
        model_source=source,
        model_revision=next(filter(None, commits), None),
    )


def _pin_pools(spec: PDClusterSpec, observed: Observed) -> Iterator[ScalePool]:
    for role, scaled in observed.pool_replicas.items():
        pinned = spec.pool(role).replicas
        if pinned is not None and pinned != scaled:
            yield ScalePool(role, pinned)


def _wake_seconds(spec: PDClusterSpec, pools: Sequence[PoolPlan], now: float) -> float:
    """Returns when to plan again, for timers and to poll the coordinators.

    A change to a pod wakes the shell sooner.
    """
    waits = [SETTLED_WAKE_SECONDS, max(spec.timeouts.replace_seconds / 2, 0.5)]
    for worker in (worker for pool in pools for worker in pool.active):
        if worker.state is WorkerState.JOINING:
            waits.append(max((now - worker.since) / 2, 0.1))
        elif worker.state is WorkerState.LOST:
            waits.append(1)
        elif worker.state is WorkerState.FAILED and worker.retry_at is not None:
            waits.append(worker.retry_at - now)
    return min(waits)
