"""Writes up a plan: the status to store, and the events that tell what changed."""

from collections.abc import Iterator, Mapping

from pd_operator.api.names import ROLES, Role, pool_name
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus, PoolStatus
from pd_operator.plan import conditions
from pd_operator.plan.actions import Action, CreateWorker, Event, ScalePool
from pd_operator.plan.evidence import Evidence
from pd_operator.plan.observed import Observed
from pd_operator.plan.pairing import Pairing
from pd_operator.plan.roster import Roster

_ALARMS = ("FingerprintMismatch", "ProgressDeadlineExceeded")
"""The reasons that belong to no one worker, whose own events would have told of them."""


def cluster_status(
    spec: PDClusterSpec,
    observed: Observed,
    pins: PDClusterStatus,
    rosters: Mapping[Role, Roster],
    pairing: Pairing,
    evidence: Evidence,
    now: float,
) -> PDClusterStatus:
    before, pools = observed.status, list(rosters.values())
    resized = any(roster.desired != roster.before.desired_replicas for roster in pools)
    unchanged = observed.generation == before.observed_generation and not resized
    changed_at = before.changed_at if unchanged and before.changed_at is not None else now
    progress = (worker.since for roster in pools for worker in roster.new if worker.ready)
    idle_seconds = now - max([changed_at, *progress])
    verdicts = conditions.judge(spec, observed, pools, pairing, evidence, idle_seconds)
    transports = {member.transport for member in evidence.fleet.workers if member.transport}
    return pins.model_copy(
        update={
            "observed_generation": observed.generation,
            "endpoint": observed.endpoint,
            "kv_transport": transports.pop() if len(transports) == 1 else before.kv_transport,
            "changed_at": None if verdicts["Progressing"].reason == "Complete" else changed_at,
            "conditions": [
                conditions.record(*verdict, observed, now) for verdict in verdicts.items()
            ],
            **{r.role: _pool_status(r, pairing, evidence, spec.rollout.paused) for r in pools},
        }
    )


def _pool_status(roster: Roster, pairing: Pairing, evidence: Evidence, paused: bool) -> PoolStatus:
    before, target = roster.before, roster.target
    stable = _is_stable(roster, pairing, paused)
    devices = [member.device for member in map(evidence.member, roster.new) if member]
    devices.append(before.device if before.revision == target.revision else None)
    devices.append(target.pool.kubernetes_device if target.image else None)
    return PoolStatus(
        desired_replicas=roster.desired,
        replicas=len(roster.active),
        ready_replicas=sum(worker.ready for worker in roster.active),
        updated_replicas=len(roster.new),
        draining_replicas=len(roster.leaving),
        revision=target.revision,
        device=next(filter(None, devices), None),
        image=target.image,
        in_place=roster.in_place,
        stable_blueprint=target.dumps() if stable else before.stable_blueprint,
        incarnations=roster.incarnations,
        workers=roster.remaining,
    )


def _is_stable(roster: Roster, pairing: Pairing, paused: bool) -> bool:
    """The target has rolled out, or serves beside none but abandoned revisions.

    A stable revision that has no worker left is no help: a new one would find no peer.
    """
    if not roster.rolling and not roster.desired:
        # An empty pool may grow at any time, and must then pair with what the other one runs.
        peer = pairing.peer(roster)
        proven = not peer.rolling and (not peer.desired or any(w.ready for w in peer.new))
        return roster.stable is None or (proven and not paused)
    outlived = bool(roster.old) and not any(roster.blueprint(w.revision) for w in roster.old)
    return (outlived or not roster.rolling) and bool(pairing.available(roster, roster.new))


def announce(observed: Observed, status: PDClusterStatus, actions: list[Action]) -> Iterator[Event]:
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
    alarms = (*_ALARMS, problem.reason) if problem else _ALARMS
    for condition in status.conditions:
        if condition.reason in alarms and condition.reason not in said:
            said.add(condition.reason)
            yield Event("Warning", condition.reason, condition.message)
        elif condition.reason == "Paused" and condition.reason not in said:
            yield Event("Normal", condition.reason, condition.message)
