"""Builds a plan's status, and the Events that say what changed."""

from collections.abc import Iterator, Mapping

from pd_operator.api.names import ROLES, Role, pool_name
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus, PoolStatus
from pd_operator.plan import conditions, history, warnings
from pd_operator.plan.actions import Action, CreateWorker, Event, ScalePool
from pd_operator.plan.observed import Observed
from pd_operator.plan.pairing import Pairing
from pd_operator.plan.pool import PoolPlan
from pd_operator.plan.views import CoordinatorViews
from pd_operator.plan.warnings import TENANTS_INVALID

_CLUSTER_WARNING_REASONS = ("FingerprintMismatch", "ProgressDeadlineExceeded", TENANTS_INVALID)
"""These reasons concern no single worker, so their Events are made from the conditions."""


def cluster_status(
    spec: PDClusterSpec,
    observed: Observed,
    pins: PDClusterStatus,
    by_role: Mapping[Role, PoolPlan],
    pairing: Pairing,
    views: CoordinatorViews,
    now: float,
) -> PDClusterStatus:
    before, pools = observed.status, list(by_role.values())
    resized = any(pool.desired != pool.before.desired_replicas for pool in pools)
    unchanged = observed.generation == before.observed_generation and not resized
    changed_at = before.changed_at if unchanged and before.changed_at is not None else now
    progress = (worker.since for pool in pools for worker in pool.new if worker.ready)
    idle_seconds = now - max([changed_at, *progress])
    values = conditions.evaluate(spec, observed, pools, pairing, views, idle_seconds)
    transports = {view.transport for view in views.fleet.workers if view.transport}
    first_available_at = before.first_available_at
    if first_available_at is None and values["Available"].holds:
        first_available_at = now
    # A pool may stay short of workers for reasons that have nothing to do with the spec.
    has_served = values["Available"].holds and not observed.coordinators.outdated
    is_complete = values["Ready"].holds or (has_served and all(map(_has_rolled_out, pools)))
    return pins.model_copy(
        update={
            "observed_generation": observed.generation,
            "endpoint": observed.endpoint,
            "kv_transport": transports.pop() if len(transports) == 1 else before.kv_transport,
            "changed_at": None if values["Progressing"].reason == "Complete" else changed_at,
            "first_available_at": first_available_at,
            "history": history.record(spec, observed, is_complete),
            "conditions": [conditions.record(*value, observed, now) for value in values.items()],
            **{r.role: _pool_status(r, pairing, views, spec.rollout.paused) for r in pools},
        }
    )


def _has_rolled_out(pool: PoolPlan) -> bool:
    return not pool.rolling and (not pool.desired or any(worker.ready for worker in pool.new))


def _pool_status(
    pool: PoolPlan, pairing: Pairing, views: CoordinatorViews, paused: bool
) -> PoolStatus:
    before, target = pool.before, pool.target
    stable = _is_stable(pool, pairing, paused)
    devices = [view.device for view in map(views.of, pool.new) if view]
    devices.append(before.device if before.revision == target.revision else None)
    devices.append(target.pool.kubernetes_device if target.image else None)
    return PoolStatus(
        desired_replicas=pool.desired,
        replicas=len(pool.active),
        ready_replicas=sum(worker.ready for worker in pool.active),
        updated_replicas=len(pool.new),
        draining_replicas=len(pool.leaving),
        revision=target.revision,
        device=next(filter(None, devices), None),
        image=target.image,
        in_place=pool.in_place,
        stable_blueprint=target.dumps() if stable else before.stable_blueprint,
        incarnations=pool.incarnations,
        workers=warnings.drop_surplus_messages(pool.remaining),
    )


def _is_stable(pool: PoolPlan, pairing: Pairing, paused: bool) -> bool:
    """Whether to record the target as the pool's stable revision.

    The target must have an available worker, and any remaining old workers must be of abandoned
    revisions. A stable revision with no workers left is no use as a fallback, because a new worker
    of it would find no peer.
    """
    if not pool.rolling and not pool.desired:
        # An empty pool may be scaled up at any time, and its workers must then pair with the other
        # pool's. So its stable revision advances only once the other pool has rolled out.
        peer = pairing.peer(pool)
        proven = not peer.rolling and (not peer.desired or any(w.ready for w in peer.new))
        return pool.stable is None or (proven and not paused)
    outlived = bool(pool.old) and not any(pool.blueprint(w.revision) for w in pool.old)
    return (outlived or not pool.rolling) and bool(pairing.available(pool, pool.new))


def change_events(
    observed: Observed, status: PDClusterStatus, actions: list[Action]
) -> Iterator[Event]:
    before = observed.status
    for role in ROLES:
        was, pool = before.pool(role), status.pool(role)
        if was.revision and was.revision != pool.revision:
            yield Event(
                "Normal", "RollingOut", f"The {role} pool's revision is now {pool.revision}"
            )
        if was.revision and was.desired_replicas != pool.desired_replicas:
            counts = f"from {was.desired_replicas} to {pool.desired_replicas}"
            yield Event("Normal", "Scaling", f"Scaling the {role} pool {counts}")
    switching, was_switching = status.role_switching, before.role_switching
    is_news = switching and not (was_switching and was_switching.reason == switching.reason)
    if switching and is_news and switching.reason in ("PoolsDiffer", "NotSupported"):
        yield Event("Warning", "CannotSwitchRoles", switching.message)
    for action in actions:
        if isinstance(action, CreateWorker):
            what = f"{action.name} at revision {action.blueprint.revision}"
            yield Event(
                "Normal", "Replacing" if action.replaces else "Creating", f"Starting {what}"
            )
        elif isinstance(action, ScalePool) and before.observed_generation == observed.generation:
            yield Event(
                "Warning",
                "ReplicasPinned",
                f"PDPool {pool_name(observed.name, action.role)} goes back to {action.replicas}, "
                f"because spec.{action.role}.replicas pins it; remove that field to scale the PDPool",
            )
    said = {condition.reason for condition in before.conditions}
    problem = observed.coordinators.problem
    warning_reasons = (
        (*_CLUSTER_WARNING_REASONS, problem.reason) if problem else _CLUSTER_WARNING_REASONS
    )
    for condition in status.conditions:
        if condition.reason in warning_reasons and condition.reason not in said:
            said.add(condition.reason)
            yield Event("Warning", condition.reason, condition.message)
        elif condition.reason == "Paused" and condition.reason not in said:
            yield Event("Normal", condition.reason, condition.message)
