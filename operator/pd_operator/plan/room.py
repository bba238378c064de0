"""Reads a scheduler's message, to tell whether retiring a worker could make room for another.

A message that is not understood counts as "no". The rollout then waits and says why, which costs
less than a healthy worker.
"""

import re

from pd_operator.plan.blueprint import Blueprint

_SHORT_OF_RESOURCES = re.compile(r"insufficient|too many pods|resource gap", re.IGNORECASE)
_HELD_BY_OTHER_PODS = re.compile(
    r"free ports|anti-affinity rules|topology spread constraints(?! \(missing)"
    r"|max volume count|ReadWriteOncePod|cannot allocate all claims"
)
_FITS_NO_EMPTY_NODE = re.compile(
    r"preemption: 0/(\d+) nodes are available: \1 Preemption is not helpful"
)
_EXCLUDED_BY = {
    "nodeSelector": "node affinity/selector",
    "affinity": "node affinity/selector",
    "tolerations": "taint",
}


def could_be_made(message: str, new: Blueprint, old: Blueprint | None) -> bool:
    """Whether a worker of `new`, which got `message`, might fit once a worker of `old` has gone."""
    if old and any(
        words in message and _pod_field(new, field) != _pod_field(old, field)
        for field, words in _EXCLUDED_BY.items()
    ):
        return (
            False  # The nodes that the change rules out may be the ones that the old workers hold.
        )
    is_full = _SHORT_OF_RESOURCES.search(message) and not _FITS_NO_EMPTY_NODE.search(message)
    return bool(is_full or _HELD_BY_OTHER_PODS.search(message))


def _pod_field(blueprint: Blueprint, field: str) -> object:
    spec = blueprint.pool.template.get("spec")
    return spec.get(field) if isinstance(spec, dict) else None
