"""What docs/operations.md promises, judged by what exists in a World and apart from the planner."""

import math
from collections import Counter
from typing import NamedTuple

from pd_operator.api.names import ROLES, other_role
from pd_operator.plan.blueprint import Blueprint


class Allowance(NamedTuple):
    surge: int
    unavailable: int
    downtime: bool
    """The spec accepts that the whole pool is down."""


def allowance(world, role):
    pool, asked = world.status.pool(role), world.stored.spec.pool(role).rollout
    replicas, surge, unavailable = pool.desired_replicas, asked.max_surge, asked.max_unavailable
    if surge is None:
        return Allowance(1, int(pool.in_place), replicas == 0)
    if isinstance(surge, str):
        surge, unavailable = math.ceil(replicas / 2), replicas // 4
    return Allowance(surge, unavailable, unavailable >= replicas)


def _serves_alone(world, role):
    return role == "decode" and world.stored.spec.routing.disaggregation == "Adaptive"


def available(world):
    """Workers that really serve, beside a peer if they need one, and that are not condemned."""
    pools = (world.status.pool(role) for role in ROLES)
    kept = {w.incarnation for pool in pools for w in pool.workers if not w.leaving}
    serving = {
        role: [e.fingerprint for e in world.serving(role) if e.action.incarnation in kept]
        for role in ROLES
    }
    return {
        role: sum(
            _serves_alone(world, role) or fingerprint in serving[other_role(role)]
            for fingerprint in serving[role]
        )
        for role in ROLES
    }


def check_availability(world, before, after):
    for role in ROLES:
        needed = [role] if _serves_alone(world, role) else ROLES
        if not any(allowance(world, each).downtime for each in needed):
            desired = world.status.pool(role).desired_replicas
            last = role == "decode" or not _serves_alone(world, "decode")
            floor = max(desired - allowance(world, role).unavailable, last)
            assert after[role] >= min(before[role], floor), f"too few {role} workers are available"


def check_surge(world, role):
    pods = world.pods_of(role)
    ending = {pod.incarnation for pod in pods if pod.terminating or pod.exit}
    whole = Counter(pod.incarnation for pod in pods)
    alive = {p.incarnation for p in pods if whole[p.incarnation] == p.count} - ending
    most = world.status.pool(role).desired_replicas + allowance(world, role).surge
    assert len(alive) <= most, "beyond the surge"


def check_pause(world, before):
    """Once a pool has rolled out, a pause lets no more of its workers come at a newer revision."""
    for role in ROLES:
        was, pool = before.pool(role), world.status.pool(role)
        stable = was.stable_blueprint
        if stable and was.revision and Blueprint.loads(stable).revision != pool.revision:
            earlier, later = (
                sum(w.revision == pool.revision and not w.leaving for w in each.workers)
                for each in (was, pool)
            )
            assert later <= earlier, f"the {role} pool rolled on through a pause"


def can_roll_with_no_spare(world):
    """Each pool may do without a worker, which need not be half of the last pair, and there is no
    interrupted change of model to undo."""

    def can(role):
        allowed, replicas = allowance(world, role), world.status.pool(role).desired_replicas
        unstated = world.stored.spec.pool(role).rollout.max_surge is None
        return allowed.downtime or (replicas > 1 and (unstated or allowed.unavailable > 0))

    model = world.stored.spec.model.name
    old = {
        world.engines[pod.incarnation].action.blueprint.model.name for pod in world.pods.values()
    }
    return all(map(can, ROLES)) and len(old - {model}) < 2


def holds_a_broken_revision(world):
    """A fleet with no workers takes its spec on trust, and a pause then keeps it, mended or not."""
    stable = (Blueprint.loads(world.status.pool(role).stable_blueprint) for role in ROLES)
    return any(b and (b.model.name == "crashes" or b.image == "missing") for b in stable)


def is_whole(world):
    """Each pool has its workers, at whatever revisions, and all of them serve."""
    return all(
        len(world.serving(role))
        == len(pool.workers)
        == pool.ready_replicas
        >= pool.desired_replicas
        for role, pool in ((role, world.status.pool(role)) for role in ROLES)
    )


def check_as_specified(world):
    assert world.status.holds("Ready"), f"never Ready: {world.status.to_json()}"
    for role in ROLES:
        pool = world.status.pool(role)
        assert len(world.serving(role)) == pool.desired_replicas
        span = world.stored.spec.pool(role).pods_per_replica
        revisions = [pod.revision for pod in world.pods_of(role)]
        assert revisions == [pool.revision] * pool.desired_replicas * span
