"""Picks the workers for a request, or says which pool has no room for it."""

from collections.abc import Callable
from typing import NamedTuple

from pd_engine.coordinator.cohort import Cohort
from pd_engine.coordinator.pool import Pool
from pd_engine.coordinator.worker import Worker
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.topology import Role, blocks_for

SHORT_PROMPT_TOKENS = 32
"""In adaptive mode, decode computes up to this many prompt tokens itself: a handoff costs more."""
BACKED_UP_STEPS = 4
"""In adaptive mode, prefill is skipped when its backlog exceeds decode's by this many full steps."""
STARVATION_SECONDS = 1
"""Another coordinator's short requests may take every block as it comes free. So a request that has
found no room for this long is sent anyway, to wait in the leader's first-come, first-served queue."""


class Assignment(NamedTuple):
    worker: Worker
    blocks: int
    """Includes blocks that are cached there, since a worker counts unused cached blocks as spare."""
    tokens: int
    """The prompt tokens that the worker would have to compute."""


class Placement(NamedTuple):
    decode: Assignment
    """The worker that generates. For a request of one token it may be in the prefill pool."""
    prefill: Assignment | None


def never_fits(cohort: Cohort, request: EngineRequest, adaptive: bool) -> Failure | None:
    limits = [("decode", request.max_length, cohort.decode.capacity)]
    if not adaptive and not request.generated:
        limits.append(("prefill", request.length, cohort.prefill.capacity))
    for role, tokens, capacity in limits:
        if tokens > capacity > 0:
            message = f"the request needs room for {tokens} tokens; a {role} worker has {capacity}"
            return Failure(Code.CONTEXT_LENGTH_EXCEEDED, message)
    return None


def place(cohort: Cohort, request: EngineRequest, adaptive: bool, now: float) -> Placement | Role:
    size, length, max_length = cohort.block_size, request.length, request.max_length
    may_be_starved = now - request.queued_at >= STARVATION_SECONDS

    def assign(
        pool: Pool, holds: int, grows_to: int, reaches: Callable[[Worker], bool] = lambda _: True
    ) -> Assignment | None:
        blocks = blocks_for(holds, size)

        def suits(worker: Worker) -> bool:
            can_take = worker.has_room(blocks) or (may_be_starved and worker.is_filled_by_others)
            return can_take and grows_to <= worker.capacity and reaches(worker)

        best = pool.choose(request.prefixes, suits)
        return best and Assignment(best.worker, blocks, length - best.cached_blocks * size)

    # A request for one token needs no decode worker. A resumed request does not take this shortcut,
    # because its failed transfer may be the first sign that the prefill worker is dead.
    if max_length == length + 1 and not request.generated and max_length <= cohort.prefill.capacity:
        if prefill_only := assign(cohort.prefill, max_length, max_length):
            return Placement(prefill_only, None)
        if not adaptive:
            return "prefill"

    reservation = min(length + size, max_length)
    decode = assign(cohort.decode, reservation, max_length)
    if decode is None:
        return "decode"
    # If the prefill pool is gone, or too small for a stream that has grown, decode resumes it alone.
    no_prefill_fits = bool(request.generated) and length > cohort.prefill.capacity
    if no_prefill_fits or (adaptive and decode.tokens <= SHORT_PROMPT_TOKENS):
        return Placement(decode, None)

    reader = decode.worker
    prefill = assign(cohort.prefill, length, length, lambda w: reader.can_read_from(w, now))
    if adaptive and (prefill is None or _is_backed_up(prefill.worker, reader)):
        return Placement(decode, None)
    if prefill is None and (prefill := assign(cohort.prefill, length, length)):
        # This prefill worker has room, but the chosen decode worker cannot read from it. Try another.
        source = prefill.worker
        decode = assign(
            cohort.decode, reservation, max_length, lambda w: w.can_read_from(source, now)
        )
    return Placement(decode._replace(tokens=0), prefill) if decode and prefill else "prefill"


def _is_backed_up(prefill: Worker, decode: Worker) -> bool:
    return prefill.backlog > decode.backlog + BACKED_UP_STEPS * prefill.serves.batch_tokens
