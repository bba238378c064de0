"""Picks the workers for a request, or says which pool has no room for it."""

from typing import NamedTuple

from pd_engine.coordinator.cohort import Cohort
from pd_engine.coordinator.pool import Choice, Pool
from pd_engine.coordinator.request import Request
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.topology import Role, blocks_for

SHORT_PROMPT_TOKENS = 32
"""Adaptive: this few add less to one decode step than a handoff would cost."""
BACKED_UP_STEPS = 4
"""Adaptive: prefill is backed up when it owes this many full steps more than decode does."""


class Claim(NamedTuple):
    choice: Choice
    blocks: int
    tokens: int


class Placement(NamedTuple):
    decode: Claim
    """The worker that generates, whichever pool it is in."""
    prefill: Claim | None


def never_fits(cohort: Cohort, request: Request, adaptive: bool) -> Failure | None:
    limits = [("decode", request.longest, cohort.decode.capacity)]
    if not adaptive and not request.generated:
        limits.append(("prefill", request.length, cohort.prefill.capacity))
    for role, tokens, capacity in limits:
        if tokens > capacity > 0:
            message = (
                f"the request needs room for {tokens} tokens, and a {role} worker holds {capacity}"
            )
            return Failure(Code.CONTEXT_LENGTH_EXCEEDED, message)
    return None


def place(cohort: Cohort, request: Request, adaptive: bool, now: float) -> Placement | Role:
    size, length = cohort.block_size, request.length

    def claim(pool: Pool, holds: int, longest: int, reader: Choice | None = None) -> Claim | None:
        blocks = blocks_for(holds, size)

        def suits(choice: Choice) -> bool:
            worker = choice.worker
            reachable = reader is None or reader.worker.can_read_from(worker, now)
            roomy = worker.has_room(blocks - choice.cached_blocks)
            return reachable and roomy and longest <= worker.capacity

        choice = pool.choose(request.prefixes, suits)
        if choice is None:
            return None
        return Claim(choice, blocks - choice.cached_blocks, length - choice.cached_blocks * size)

    if request.longest == length + 1 and request.longest <= cohort.prefill.capacity:
        if alone := claim(cohort.prefill, request.longest, request.longest):
            return Placement(alone, None)
        if not adaptive:
            return "prefill"

    decode = claim(cohort.decode, min(length + size, request.longest), request.longest)
    if decode is None:
        return "decode"
    outgrew_prefill = bool(request.generated) and length > cohort.prefill.capacity > 0
    if outgrew_prefill or (adaptive and decode.tokens <= SHORT_PROMPT_TOKENS):
        return Placement(decode, None)

    prefill = claim(cohort.prefill, length, length, decode.choice)
    if adaptive and (prefill is None or _is_backed_up(prefill.choice, decode.choice)):
        return Placement(decode, None)
    if prefill is not None:
        return Placement(decode._replace(tokens=0), prefill)

    # Prefill may have room, and only this decode worker be unable to reach it.
    prefill = claim(cohort.prefill, length, length)
    if prefill is None:
        return "prefill"
    source, blocks = prefill.choice.worker, decode.blocks + decode.choice.cached_blocks
    for worker in cohort.decode.workers:
        fits = worker.has_room(blocks) and request.longest <= worker.capacity
        if fits and worker.can_read_from(source, now):
            return Placement(Claim(Choice(worker, 0), blocks, 0), prefill)
    return "prefill"


def _is_backed_up(prefill: Choice, decode: Choice) -> bool:
    margin = BACKED_UP_STEPS * prefill.worker.serves.batch_tokens
    return prefill.worker.backlog > decode.worker.backlog + margin
