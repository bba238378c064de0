"""How far a pool may exceed, or fall short of, its size during a rollout."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from pd_operator.api.spec import PoolRollout


@dataclass(frozen=True)
class RolloutBudget:
    surge: int
    min_available: int
    """The number of workers that must stay available."""
    allows_outage: bool
    """Whether the spec allows the whole pool to be down, so that the last serving pair may go."""

    @classmethod
    def of(cls, rollout: PoolRollout, replicas: int, in_place: bool) -> Self:
        surge = 1 if rollout.max_surge is None else _workers(rollout.max_surge, replicas, math.ceil)
        unavailable = _workers(rollout.max_unavailable or 0, replicas, math.floor)
        if surge == 0:
            unavailable = max(unavailable, 1)
        return cls(
            surge=surge if replicas else 0,
            min_available=max(replicas - max(unavailable, in_place), 0),
            allows_outage=unavailable >= replicas,
        )


def _workers(share: int | str, replicas: int, rounded: Callable[[float], int]) -> int:
    return share if isinstance(share, int) else rounded(int(share.rstrip("%")) * replicas / 100)
