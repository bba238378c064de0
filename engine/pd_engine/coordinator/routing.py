"""Picks the workers for a request, or says which pool has no room for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pd_engine.coordinator.cohort import Cohort
from pd_engine.coordinator.pool import Pool
from pd_engine.coordinator.shared_prompts import SharedPrompt
from pd_engine.coordinator.worker import Worker, WorkerState
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.topology import Role, blocks_for

SHORT_PROMPT_TOKENS = 32
"""In adaptive mode, decode computes up to this many prompt tokens itself: a handoff costs more."""
BACKED_UP_STEPS = 4
"""In adaptive mode, decode computes a prompt that it would finish this many of prefill's full steps
sooner. For less, it does not slow its streams."""
STARVATION_SECONDS = 1
"""Another coordinator's short requests may take every block as it comes free. So a request that has
found no room for this long is sent anyway, to wait in the leader's first-come, first-served queue."""

SPREAD_SEQUENCES = 32
"""A choice joins its siblings, unless their worker has this many more sequences than another."""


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


def place(
    cohort: Cohort, request: EngineRequest, shared: SharedPrompt | None, adaptive: bool, now: float
) -> Placement | Role | Literal["carrier"]:
    """Says where the request goes, or else what it waits for: room in a pool, or a sibling."""
    if shared is None:
        return _Search(cohort, request, adaptive, now).place()
    beside = _BesideSibling(cohort, request, adaptive, now, shared).place()
    if isinstance(beside, Placement) and beside.decode.worker.occupancy < SPREAD_SEQUENCES:
        return beside
    if shared.carrier and not isinstance(beside, Placement):
        return "carrier"
    elsewhere = _AsCarrier(cohort, request, adaptive, now, shared).place()
    if not isinstance(beside, Placement):
        return elsewhere
    most = beside.decode.worker.occupancy - SPREAD_SEQUENCES
    if isinstance(elsewhere, Placement) and elsewhere.decode.worker.occupancy <= most:
        return "carrier" if shared.carrier else elsewhere
    return beside


_Filter = Callable[[Worker], bool]


@dataclass
class _Search:
    cohort: Cohort
    request: EngineRequest
    adaptive: bool
    now: float

    def place(self) -> Placement | Role:
        cohort, request, adaptive, now = self.cohort, self.request, self.adaptive, self.now
        length, max_length = request.length, request.max_length
        # A request for one token needs no decode worker. A resumed request does not take this
        # shortcut, because its failed transfer may be the first sign that the prefill worker is dead.
        if length + 1 == max_length <= cohort.prefill.capacity and not request.generated:
            if prefill_only := self._generator(cohort.prefill, lambda _: True):
                return Placement(prefill_only, None)
            if not adaptive:
                return "prefill"

        decode = self._generator(cohort.decode, lambda _: True)
        if decode is None:
            return "decode"
        if self._computes_alone(decode):
            return Placement(decode, None)

        reader = decode.worker
        prefill = self._prefill(lambda w: reader.can_read_from(w, now))
        if adaptive and (prefill is None or _is_backed_up(prefill, decode)):
            return Placement(decode, None)
        if prefill is None and (prefill := self._prefill(lambda _: True)):
            # This prefill worker has room, but the chosen decode worker cannot read from it.
            source = prefill.worker
            decode = self._generator(cohort.decode, lambda w: w.can_read_from(source, now))
        return Placement(decode._replace(tokens=0), prefill) if decode and prefill else "prefill"

    def _computes_alone(self, decode: Assignment) -> bool:
        """If the prefill pool is gone, or too small for a stream that has grown, decode resumes it."""
        request = self.request
        no_prefill_fits = bool(request.generated) and request.length > self.cohort.prefill.capacity
        return no_prefill_fits or (self.adaptive and decode.tokens <= SHORT_PROMPT_TOKENS)

    def _generator(self, pool: Pool, reaches: _Filter) -> Assignment | None:
        return self._assign(pool, self._reservation(), self.request.max_length, reaches)

    def _prefill(self, reaches: _Filter) -> Assignment | None:
        length = self.request.length
        blocks = blocks_for(length, self.cohort.block_size)
        return self._assign(self.cohort.prefill, blocks, length, reaches)

    def _reservation(self) -> int:
        size = self.cohort.block_size
        return blocks_for(min(self.request.length + size, self.request.max_length), size)

    def _assign(
        self, pool: Pool, blocks: int, grows_to: int, reaches: _Filter
    ) -> Assignment | None:
        best = pool.choose(
            self.request.prefixes, lambda w: self._fits(w, blocks, grows_to) and reaches(w)
        )
        if best is None:
            return None
        tokens = self.request.length - best.cached_blocks * self.cohort.block_size
        return Assignment(best.worker, blocks, tokens)

    def _fits(self, worker: Worker, blocks: int, grows_to: int) -> bool:
        may_be_starved = self.now - self.request.queued_at >= STARVATION_SECONDS
        can_take = worker.has_room(blocks) or (may_be_starved and worker.is_filled_by_others)
        return can_take and grows_to <= worker.capacity


@dataclass
class _ForChoice(_Search):
    shared: SharedPrompt

    def _prefill(self, reaches: _Filter) -> Assignment | None:
        """Prefers a worker that has computed the prompt for a sibling."""
        seen, choose = self.shared.seen_at, super()._prefill
        return (choose(lambda w: w in seen and reaches(w)) if seen else None) or choose(reaches)


class _AsCarrier(_ForChoice):
    """Looks among the workers that may lack the prompt."""

    def _generator(self, pool: Pool, reaches: _Filter) -> Assignment | None:
        return super()._generator(pool, lambda w: not self.shared.is_on(w, self.now) and reaches(w))


class _BesideSibling(_ForChoice):
    """Looks among the workers that have the prompt."""

    def _computes_alone(self, decode: Assignment) -> bool:
        """A new choice lacks at most one block. One that resumes has its own tokens handed over."""
        return not self.request.generated or super()._computes_alone(decode)

    def _generator(self, pool: Pool, reaches: _Filter) -> Assignment | None:
        request, size = self.request, self.cohort.block_size
        shared_blocks = (len(request.prompt) - 1) // size
        holders = (
            worker
            for worker in self.shared.seen_at
            if worker.state is WorkerState.READY and self.cohort.pool(worker) is pool
        )
        for worker in sorted(holders, key=lambda holder: holder.occupancy):
            # While a sibling holds the shared blocks, they take nothing more from the spare ones.
            blocks = self._reservation() - (shared_blocks if self.shared.users[worker] else 0)
            has_prompt = self.shared.is_on(worker, self.now)
            if has_prompt and self._fits(worker, blocks, request.max_length) and reaches(worker):
                return Assignment(worker, blocks, request.length - shared_blocks * size)
        return None


def _is_backed_up(prefill: Assignment, decode: Assignment) -> bool:
    """Decode's streams and its smaller chunks slow its prompts, so its tokens count for more."""
    fast, slow = prefill.worker.totals.prompt_rate, decode.worker.totals.prompt_rate
    on_decode = (decode.worker.backlog + decode.tokens) * (fast / slow if fast and slow else 1)
    margin = BACKED_UP_STEPS * prefill.worker.serves.batch_tokens
    return prefill.worker.backlog + prefill.tokens > on_decode + margin
