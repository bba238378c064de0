"""Picks the workers for a request, or says which pool has no room for it."""

from collections.abc import Callable
from typing import NamedTuple

from pd_engine.coordinator.attempt import Request
from pd_engine.coordinator.cohort import Cohort
from pd_engine.coordinator.pool import Pool
from pd_engine.coordinator.worker import Worker
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.topology import Role, blocks_for

SHORT_PROMPT_TOKENS = 32
"""Adaptive: this few add less to one decode step than a handoff would cost."""
BACKED_UP_STEPS = 4
"""Adaptive: prefill is backed up when it owes this many full steps more than decode does."""
PATIENCE_SECONDS = 1
"""Another coordinator's short requests may take every block as it comes free. So a request that has
seen no room for this long joins a leader's own queue, where the first to come is served."""


class Assignment(NamedTuple):
    worker: Worker
    blocks: int
    """All that it needs: a cached block that nobody holds counts as room until it is hit."""
    tokens: int
    """Those that the worker would have to compute."""


class Placement(NamedTuple):
    decode: Assignment
    """The worker that generates, whichever pool it is in."""
    prefill: Assignment | None


def never_fits(cohort: Cohort, request: Request, adaptive: bool) -> Failure | None:
    limits = [("decode", request.max_length, cohort.decode.capacity)]
    if not adaptive and not request.generated:
        limits.append(("prefill", request.length, cohort.prefill.capacity))
    for role, tokens, capacity in limits:
        if tokens > capacity > 0:
            message = f"the request needs room for {tokens} tokens; a {role} worker has {capacity}"
            return Failure(Code.CONTEXT_LENGTH_EXCEEDED, message)
    return None


def place(cohort: Cohort, request: Request, adaptive: bool, now: float) -> Placement | Role:
    size, length, max_length = cohort.block_size, request.length, request.max_length
    impatient = now - request.queued_at >= PATIENCE_SECONDS

    def claim(
        pool: Pool, holds: int, grows_to: int, reaches: Callable[[Worker], bool] = lambda _: True
    ) -> Assignment | None:
        blocks = blocks_for(holds, size)

        def suits(worker: Worker) -> bool:
            welcome = worker.has_room(blocks) or (impatient and worker.is_contested)
            return welcome and grows_to <= worker.capacity and reaches(worker)

        best = pool.choose(request.prefixes, suits)
        return best and Assignment(best.worker, blocks, length - best.cached_blocks * size)

    # Not for a resume: its failed transfer may be the first sign that this prefill worker is dead.
    if max_length == length + 1 and not request.generated and max_length <= cohort.prefill.capacity:
        if alone := claim(cohort.prefill, max_length, max_length):
            return Placement(alone, None)
        if not adaptive:
            return "prefill"

    reservation = min(length + size, max_length)
    decode = claim(cohort.decode, reservation, max_length)
    if decode is None:
        return "decode"
    # A stream that is under way does not wait for a prefill pool that is gone, or too small by now.
    stranded = bool(request.generated) and length > cohort.prefill.capacity
    if stranded or (adaptive and decode.tokens <= SHORT_PROMPT_TOKENS):
        return Placement(decode, None)

    reader = decode.worker
    prefill = claim(cohort.prefill, length, length, lambda w: reader.can_read_from(w, now))
    if adaptive and (prefill is None or _is_backed_up(prefill.worker, reader)):
        return Placement(decode, None)
    if prefill is None and (prefill := claim(cohort.prefill, length, length)):
        source = prefill.worker  # which has room, and only that reader cannot reach
        decode = claim(
            cohort.decode, reservation, max_length, lambda w: w.can_read_from(source, now)
        )
    return Placement(decode._replace(tokens=0), prefill) if decode and prefill else "prefill"


def _is_backed_up(prefill: Worker, decode: Worker) -> bool:
    return prefill.backlog > decode.backlog + BACKED_UP_STEPS * prefill.serves.batch_tokens
