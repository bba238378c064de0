"""Moves running workers between the pools, where `scaling` would stop one and start another.

A move changes the pool under which the status lists a worker, and raises the number of its
assignment. All else follows from that record, in every plan until it is done: the assignment is sent
until the coordinators report it, and the pods are labelled until they match. So a lost message or a
restart of the operator only delays a move.

Invariants:
- A worker moves only between blueprints that differ in nothing but the role.
- A serving worker moves only if it and every coordinator that lists it announce the ability.
- A pool gives up a worker either because it has more than it should, or in exchange for one of the
  same revision that is not serving. So no move makes a pool exceed its size or its surge.
- A moved worker counts as ready only once every coordinator reports its new role.
"""

from collections.abc import Iterator, Sequence

from pd_admin.assignments import Assignment
from pd_operator.api.names import ROLES
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import RoleSwitchingStatus, Worker, WorkerState
from pd_operator.plan.actions import AssignRoles, Event
from pd_operator.plan.blueprint import Blueprint
from pd_operator.plan.pairing import Pairing
from pd_operator.plan.pool import PoolPlan
from pd_operator.plan.views import CoordinatorViews

_FALLBACK = "so workers are stopped and started instead"


def _differences(spec: PDClusterSpec) -> list[str]:
    prefill, decode = (spec.pool(r).model_dump(exclude={"replicas", "rollout"}) for r in ROLES)
    return [field for field in prefill if prefill[field] != decode[field]]


def evaluate(
    spec: PDClusterSpec,
    pools: Sequence[PoolPlan],
    views: CoordinatorViews,
    before: RoleSwitchingStatus | None,
) -> RoleSwitchingStatus | None:
    """Says whether a change of the pools' sizes would now move workers, and if not, why."""

    def impossible(reason: str, cause: str) -> RoleSwitchingStatus:
        return RoleSwitchingStatus(possible=False, reason=reason, message=f"{cause}, {_FALLBACK}")

    if not spec.role_switching:
        return None
    if fields := _differences(spec):
        return impossible("PoolsDiffer", f"The pools differ in {', '.join(fields)}")
    if any(pool.rolling or (spec.rollout.paused and pool.fallback) for pool in pools):
        return impossible("RollingOut", "A rollout has not finished")
    if not views.answered and before and before.reason == "NotSupported":
        return before
    listed = (views.of(worker) for pool in pools for worker in pool.active)
    if unable := [view.name for view in listed if view and not view.can_switch]:
        cause = f"{min(unable)} or a coordinator runs an engine that cannot switch roles"
        return impossible("NotSupported", cause)
    return RoleSwitchingStatus(
        possible=True, reason="PoolsMatch", message="Workers move between the pools as they run"
    )


def follow(pool: PoolPlan, views: CoordinatorViews) -> None:
    """Compares each worker's recorded role with the one that it has. This runs even when
    `roleSwitching` is off, so that a move that has begun is finished."""
    for worker in pool.active:
        view = views.of(worker)
        if view is None or view.state != "Ready":
            continue
        misplaced = view.role != pool.role
        if misplaced and not view.can_switch:
            pool.retire(worker, f"it cannot switch to {pool.role}")
            continue
        # The worker's number is ahead of the record only if the status was lost.
        number = max(worker.assignment, view.assignment + misplaced)
        state = WorkerState.JOINING if misplaced and worker.ready else worker.state
        pool.update(worker, assignment=number, state=state)


def rebalance(pool: PoolPlan, pairing: Pairing, views: CoordinatorViews) -> None:
    """Gives the pool what it lacks from the other pool's surplus, least busy first.

    Only loaded workers count on either side. So a move also takes the place of a worker that is
    still starting, which `scaling` then retires.
    """
    donor = pairing.peer(pool)
    spare, present = (_loaded(each, views) for each in (donor, pool))
    count = min(len(spare) - donor.desired, pool.desired - len(present))
    movable = [worker for worker in spare if _is_able(worker, views)]
    for worker in pairing.in_removal_order(donor, movable)[: max(count, 0)]:
        why = f"the {pool.role} pool is to have {pool.desired}"
        _move(worker, donor, pool, pool.target, why)


def cover(pool: PoolPlan, pairing: Pairing, views: CoordinatorViews) -> None:
    """Gives a pool that has lost its last worker a spare one of the other pool.

    The lost worker, or its replacement, goes to the other pool in exchange. So both pools keep their
    sizes, and nothing has to move back.
    """
    donor = pairing.peer(pool)
    troubled = any(w.served or w.last_failure or w.problem for w in pool.before.workers)
    if not pool.desired or not troubled or _loaded(pool, views) or not views.answered:
        return
    # In adaptive mode, a decode worker can serve with no prefill worker at all.
    keeps_none = pairing.adaptive and pool.role == "decode"
    serving = [w for w in donor.active if w.ready and views.state(w) == "Ready"]
    for theirs, ours in ((donor.target, pool.target), (donor.stable, pool.stable)):
        if not (theirs and ours and theirs.is_twin_of(ours)):
            continue
        absent = next((w for w in pool.active if w.revision == ours.revision), None)
        for spare in pairing.in_removal_order(donor, serving):
            peers = sum(other.fingerprint == spare.fingerprint for other in serving) - 1
            fits = spare.revision == theirs.revision and _is_able(spare, views)
            if absent and fits and (peers or keeps_none):
                _move(spare, donor, pool, ours, f"the {pool.role} pool has lost its last worker")
                pool.give(absent, donor, theirs)
                return


def assignments(pools: Sequence[PoolPlan], views: CoordinatorViews) -> Iterator[AssignRoles]:
    """Yields an action with the recorded assignments that no coordinator has confirmed yet."""
    unconfirmed = tuple(
        Assignment(incarnation=w.incarnation, number=w.assignment, role=p.role, revision=w.revision)
        for p in pools
        for w in p.active
        if (view := views.of(w)) and _is_able(w, views) and view.assignment < w.assignment
    )
    if unconfirmed:
        yield AssignRoles(unconfirmed)


def _loaded(pool: PoolPlan, views: CoordinatorViews) -> list[Worker]:
    """The workers that serve, including those whose last move has not been confirmed yet."""
    states = (WorkerState.READY, WorkerState.JOINING)
    return [w for w in pool.active if w.state in states and views.state(w) != "Lost"]


def _is_able(worker: Worker, views: CoordinatorViews) -> bool:
    view = views.of(worker)
    return view is not None and view.state == "Ready" and view.can_switch


def _move(worker: Worker, donor: PoolPlan, pool: PoolPlan, blueprint: Blueprint, why: str) -> None:
    donor.give(donor.update(worker, state=WorkerState.JOINING, since=pool.now), pool, blueprint)
    message = f"Switching {worker.name} from {donor.role} to {pool.role}: {why}"
    pool.events.append(Event("Normal", "SwitchingRole", message))
