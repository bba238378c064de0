"""Reconciles one PDCluster: from its spec and what exists, what to do next and what to report.

The order is the whole algorithm: heal each pool, retire what a rollout can spare, bring each pool
to size, and report. Each step's module states what it guarantees.
"""

from collections.abc import Iterator, Sequence

from pd_operator.api.names import ROLES
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import ConditionType, PDClusterStatus, WorkerState
from pd_operator.plan import conditions, report, rollout, room, size
from pd_operator.plan.actions import Event, Plan, ScalePool
from pd_operator.plan.blueprint import Blueprint, model_source
from pd_operator.plan.budget import Budget
from pd_operator.plan.evidence import Evidence
from pd_operator.plan.health import Health
from pd_operator.plan.observed import Observed
from pd_operator.plan.pairing import Pairing
from pd_operator.plan.roster import Roster

SETTLED_WAKE_SECONDS = 5
_REFUSED: dict[ConditionType, bool] = {"Ready": False, "Progressing": False, "Degraded": True}


def plan(spec: PDClusterSpec, observed: Observed, now: float) -> Plan:
    now = round(now, 3)  # as status stores it, so that a status read back is equal
    evidence = Evidence(observed.coordinators)
    pins = _pins(spec, observed, evidence)
    rosters = {role: Roster(role, spec, observed, pins, now) for role in ROLES}
    pools = list(rosters.values())
    pairing = Pairing(rosters, evidence, spec.routing.disaggregation == "Adaptive")

    for roster in pools:
        Health(roster, spec, observed, evidence).heal()
    if not _pods_are_behind(pools, evidence):
        _roll_and_resize(spec, pools, pairing, evidence)

    status = report.cluster_status(spec, observed, pins, rosters, pairing, evidence, now)
    actions = [*_pin_pools(spec, observed), *(a for roster in pools for a in roster.actions())]
    events = [
        *(e for roster in pools for e in roster.events),
        *report.announce(observed, status, actions),
    ]
    return Plan(status, actions, events, _wake_seconds(spec, pools, now))


def refuse(observed: Observed, message: str, now: float, reason: str = "InvalidSpec") -> Plan:
    """For a spec that cannot be read or met: says so, and leaves the fleet as it is."""
    before = observed.status
    said = {
        kind: conditions.record(kind, conditions.Verdict(holds, reason, message), observed, now)
        for kind, holds in _REFUSED.items()
    }
    kept = [condition for condition in before.conditions if condition.type not in said]
    status = before.model_copy(
        update={"observed_generation": observed.generation, "conditions": [*kept, *said.values()]}
    )
    events = [] if status == before else [Event("Warning", reason, message)]
    return Plan(status, [], events, SETTLED_WAKE_SECONDS)


def _pods_are_behind(rosters: Sequence[Roster], evidence: Evidence) -> bool:
    """A worker serves whose pods we have yet to see, so we cannot tell who may be spared."""
    return any(
        worker.state is WorkerState.CREATING and evidence.state(worker) == "Ready"
        for roster in rosters
        for worker in roster.active
    )


def _roll_and_resize(
    spec: PDClusterSpec, rosters: Sequence[Roster], pairing: Pairing, evidence: Evidence
) -> None:
    for roster in rosters:
        rollout.retire_abandoned(roster, spec.rollout.paused)
        room.notice_lack_of_room(roster, spec.pool(roster.role).rollout)
    budgets = {r.role: Budget.of(spec.pool(r.role).rollout, r.desired, r.in_place) for r in rosters}
    decode_first = rosters[::-1]  # since prefill's last worker waits for it
    if spec.rollout.paused:
        for roster in decode_first:
            size.resize_paused(roster, pairing, budgets)
        return
    for roster in decode_first:
        rollout.retire_old(roster, pairing, budgets, evidence)
    for roster in decode_first:
        size.resize(roster, pairing, budgets, evidence)


def _pins(spec: PDClusterSpec, observed: Observed, evidence: Evidence) -> PDClusterStatus:
    """The images and the commit that every worker gets, so that a replacement equals its peers."""
    before, source = observed.status, model_source(spec.model)
    commits = [before.model_revision] if before.model_source == source else []
    for role in ROLES:
        stable = Blueprint.loads(before.pool(role).stable_blueprint)
        if stable and model_source(stable.model) == source:
            commits.append(stable.pinned_model_revision)
    if not any(commits):
        current = {Blueprint.of(spec, role, before).revision for role in ROLES}
        commits = [m.model_revision for m in evidence.fleet.workers if m.revision in current]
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


def _wake_seconds(spec: PDClusterSpec, rosters: Sequence[Roster], now: float) -> float:
    """A pod's change wakes the shell anyway. This is for timers, and for news from coordinators."""
    waits = [SETTLED_WAKE_SECONDS, max(spec.timeouts.replace_seconds / 2, 0.5)]
    for worker in (worker for roster in rosters for worker in roster.active):
        if worker.state is WorkerState.JOINING:
            waits.append(max((now - worker.since) / 2, 0.1))
        elif worker.state is WorkerState.LOST:
            waits.append(1)
        elif worker.state is WorkerState.FAILED and worker.retry_at is not None:
            waits.append(worker.retry_at - now)
    return min(waits)
