"""Decides which pool limits a fleet, and says so in one sentence.

Utilization alone would mislead. A single stream keeps a decode worker busy all the time, and a full
decode pool may only be holding reservations for prompts that prefill has yet to compute. So the
signs are checked in this order: missing workers, waiting requests, full pools, and the phase in
which requests spend their time.
"""

from dataclasses import dataclass
from typing import Literal

from pd_operator.api.names import Role

_FULL = 0.85
_WAITING = 0.5
_IDLE = 0.01


@dataclass(frozen=True, slots=True)
class PoolLoad:
    """A pool's load, averaged over the last few seconds."""

    ready: int
    utilization: float = 0.0
    waiting: float = 0.0
    """The number of requests that wait in the coordinators' queues because this pool is full."""
    occupancy: float = 0.0
    """The number of requests before their first token (for prefill) or after it (for decode)."""


@dataclass(frozen=True, slots=True)
class Bottleneck:
    severity: Literal["ok", "limited", "down"]
    pool: Role | None
    sentence: str


def find_bottleneck(prefill: PoolLoad, decode: PoolLoad, *, can_serve: bool) -> Bottleneck:
    if not can_serve:
        return _down(prefill, decode)
    held = _held_for_prefill(prefill, decode)
    if decode.waiting >= _WAITING and held:
        return _grow("prefill", "prompts that it has yet to compute have taken decode's room")
    if decode.waiting >= max(prefill.waiting, _WAITING):
        return _grow("decode", f"{_requests_wait(decode.waiting)} for room in it")
    if prefill.waiting >= _WAITING:
        return _grow("prefill", f"{_requests_wait(prefill.waiting)} for it")
    if held or prefill.utilization >= max(decode.utilization, _FULL):
        return _grow("prefill", f"its workers are busy {prefill.utilization:.0%} of the time")
    if decode.utilization >= _FULL:
        return _grow("decode", f"it is {decode.utilization:.0%} full")
    return _not_saturated(prefill, decode)


def _held_for_prefill(prefill: PoolLoad, decode: PoolLoad) -> bool:
    """Whether most of what decode has admitted is still waiting for a saturated prefill pool."""
    admitted = prefill.occupancy - prefill.waiting - decode.waiting
    return prefill.utilization >= _FULL and admitted > decode.occupancy


def _down(prefill: PoolLoad, decode: PoolLoad) -> Bottleneck:
    if prefill.ready and decode.ready:
        cause = "no prefill worker can pair with a decode worker"
        return Bottleneck("down", None, f"Nothing can be served: {cause}.")
    if prefill.ready or decode.ready:
        role: Role = "decode" if prefill.ready else "prefill"
        return Bottleneck("down", role, f"Nothing can be served: no {role} worker is ready.")
    return Bottleneck("down", None, "Nothing can be served: no worker is ready.")


def _grow(role: Role, evidence: str) -> Bottleneck:
    sentence = f"{role.capitalize()} limits the fleet: {evidence}, so grow the {role} pool."
    return Bottleneck("limited", role, sentence)


def _not_saturated(prefill: PoolLoad, decode: PoolLoad) -> Bottleneck:
    total = prefill.occupancy + decode.occupancy
    if total < _IDLE:
        return Bottleneck("ok", None, "Nothing limits the fleet: it is all but idle.")
    role: Role = "prefill" if prefill.occupancy > decode.occupancy else "decode"
    share = max(prefill.occupancy, decode.occupancy) / total
    return Bottleneck(
        "ok",
        role,
        f"Neither pool is full, but requests spend {share:.0%} of their time in {role}, "
        f"so grow the {role} pool first.",
    )


def _requests_wait(count: float) -> str:
    return "1 request waits" if count < 1.5 else f"{count:,.0f} requests wait"
