"""Decides which pool limits a fleet, and says so in one sentence.

Utilization alone would mislead. A single stream keeps a decode worker busy all the time, and a full
decode pool may only be holding reservations for prompts that prefill has yet to compute. So the
signs are checked in this order: waiting requests, and then full pools. A pool that has a worker for
each request limits nothing, however busy it is, since one more worker would have nothing to do.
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
    severity: Literal["ok", "limited"]
    pool: Role | None
    sentence: str


def find_bottleneck(prefill: PoolLoad, decode: PoolLoad, requests: int) -> Bottleneck:
    """For a fleet that serves, and has that many `requests` at this moment."""
    found = _strained(prefill, decode)
    if found and requests > (prefill if found.pool == "prefill" else decode).ready:
        return found
    return _not_saturated(prefill, decode)


def _strained(prefill: PoolLoad, decode: PoolLoad) -> Bottleneck | None:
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
    return None


def _held_for_prefill(prefill: PoolLoad, decode: PoolLoad) -> bool:
    """Whether most of what decode has admitted is still waiting for a saturated prefill pool."""
    admitted = prefill.occupancy - prefill.waiting - decode.waiting
    return prefill.utilization >= _FULL and admitted > decode.occupancy


def _grow(role: Role, evidence: str) -> Bottleneck:
    sentence = f"{role.capitalize()} limits the fleet: {evidence}, so grow the {role} pool."
    return Bottleneck("limited", role, sentence)


def _not_saturated(prefill: PoolLoad, decode: PoolLoad) -> Bottleneck:
    is_idle = prefill.occupancy + decode.occupancy < _IDLE
    why = "it is all but idle" if is_idle else "no request waits for either pool"
    return Bottleneck("ok", None, f"Nothing limits the fleet: {why}.")


def _requests_wait(count: float) -> str:
    return "1 request waits" if count < 1.5 else f"{count:,.0f} requests wait"
