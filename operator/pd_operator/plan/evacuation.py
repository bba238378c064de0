"""Moves a pool's only worker off a cordoned node, so that draining the node stalls no request.

The pool's PodDisruptionBudget refuses the eviction meanwhile. A larger pool needs none of this,
because its other workers serve while an evicted one is replaced.

Invariants:
- The worker is retired only once a replacement of the same revision and fingerprint is ready, and
  its pods are too, so that the pool's disruption budget never counts none.
- A rollout that is under way is left to replace the worker itself.
"""

from pd_operator.api.spec import PDClusterSpec, Pool
from pd_operator.api.status import Worker
from pd_operator.plan.actions import Event
from pd_operator.plan.budget import RolloutBudget
from pd_operator.plan.pool import PoolPlan
from pd_operator.plan.views import CoordinatorViews

_CORDON_TAINT = "node.kubernetes.io/unschedulable"


def applies_to(pool: Pool, replicas: int) -> bool:
    """With `maxSurge: 0`, the spec says that there is no room for a second worker."""
    may_surge = RolloutBudget.of(pool.rollout, replicas, in_place=False).surge > 0
    return replicas == 1 and may_surge and not _ignores_cordons(pool)


def _ignores_cordons(pool: Pool) -> bool:
    """Whether a replacement could land on the same node, only to be replaced in its turn."""
    match pool.template:
        case {"spec": {"nodeName": str(name)}} if name:
            return True
        case {"spec": {"tolerations": list(tolerations)}}:
            return any(
                isinstance(toleration, dict)
                and toleration.get("key") in (None, "", _CORDON_TAINT)
                and toleration.get("effect") in (None, "", "NoSchedule")
                for toleration in tolerations
            )
    return False


def evacuate(pool: PoolPlan, spec: PDClusterSpec, views: CoordinatorViews) -> bool:
    """Returns whether the pool is waiting for a replacement, and so must keep its extra worker."""

    def cordoned(worker: Worker) -> bool:
        return any(pod.cordoned for pod in pool.pods(worker))

    worker = next((w for w in pool.active if w.ready and cordoned(w)), None)
    if worker is None or not applies_to(spec.pool(pool.role), pool.desired):
        return False
    blueprint = pool.blueprint(worker.revision)
    others = [other for other in pool.active if other is not worker]
    rolling = worker in pool.old and not spec.rollout.paused
    mixed = any(other.revision != worker.revision for other in others)
    if blueprint is None or _ignores_cordons(blueprint.pool) or rolling or mixed or len(others) > 1:
        return False
    if not others:
        message = f"Replacing {worker.name} before it is evicted: its node is cordoned"
        pool.events.append(Event("Normal", "NodeCordoned", message))
        pool.add(blueprint)
    elif (
        pool.is_settled(others[0])
        and others[0].fingerprint == worker.fingerprint
        and views.answered
    ):
        pool.retire(worker, "its node is cordoned, and its replacement is ready")
        return False
    return True
