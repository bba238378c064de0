"""Lets the choices of one prompt share one prefill, and one handoff for each decode worker.

One choice, the carrier, takes the prompt to a decode worker by an ordinary handoff, while the others
wait. They then start on that worker with no handoff, and find the prompt's whole blocks in its cache.

Every choice remains an attempt of its own that could run anywhere. So all that is recorded here is a
hint: if it is wrong, a worker computes the prompt again, and no answer changes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from pd_engine.coordinator.effects import Effect, Send
from pd_engine.coordinator.worker import Worker, WorkerState
from pd_engine.protocol.messages import Unshare
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.sampling import Logprobs, Sample, SequenceData

KEPT_SECONDS = 1
"""How long a worker is trusted to keep the blocks after the last choice on it has ended. Later it may
have evicted them, and a handoff is safer than a long prompt computed between its decode steps."""


def _keeps_prompts(worker: Worker) -> bool:
    """A worker of the first release keeps a prompt's blocks only with prefix caching."""
    return worker.serves.shares_prompts or worker.serves.prefix_caching


@dataclass(slots=True, eq=False)
class SharedPrompt:
    number: int
    choices: int = 0
    """How many have yet to end."""
    carrier: EngineRequest | None = None
    waiting: dict[EngineRequest, None] = field(default_factory=dict)
    """Those that wait for the carrier. The dict serves as an ordered set."""
    users: dict[Worker, set[EngineRequest]] = field(default_factory=dict)
    """For each worker that was sent the prompt, the choices that now hold its blocks there."""
    seen_at: dict[Worker, float] = field(default_factory=dict)
    """When each worker was last known to have the prompt's blocks."""
    prefixes: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] | None = None
    """Those of the prompt, which only the first choice to get a token needs to compute."""

    def is_on(self, worker: Worker, now: float) -> bool:
        recently = now - self.seen_at.get(worker, -math.inf) < KEPT_SECONDS
        return recently or bool(self.users.get(worker))


class SharedPrompts:
    """Every method takes any request, and does nothing for one that has no sibling."""

    def __init__(self, effects: list[Effect], put_back: Callable[[EngineRequest], None]) -> None:
        self.of: dict[EngineRequest, SharedPrompt] = {}
        self.has_released = False
        """Whether choices have gone back to the queue. The core clears this when it places them."""
        self._effects = effects
        self._put_back = put_back
        self._last_number = 0

    def join(self, request: EngineRequest, sibling: EngineRequest) -> None:
        if sibling not in self.of:
            self._last_number += 1
            self.of[sibling] = SharedPrompt(self._last_number, choices=1)
        shared = self.of[request] = self.of[sibling]
        shared.choices += 1

    def leave(self, request: EngineRequest) -> None:
        if shared := self.of.pop(request, None):
            shared.waiting.pop(request, None)
            shared.choices -= 1
            for worker in () if shared.choices else shared.users:
                if worker.serves.shares_prompts and worker.state is not WorkerState.LOST:
                    self._effects.append(Send(worker.session, Unshare(shared.number)))

    def wait(self, request: EngineRequest) -> None:
        shared = self.of[request]
        assert shared.carrier
        shared.waiting[request] = None

    def data_for(self, request: EngineRequest, worker: Worker) -> SequenceData:
        data, shared = request.current_data(), self.of.get(request)
        if shared is None:
            return data
        shared.users.setdefault(worker, set())
        if shared.logprobs is not None:
            data = replace(data, sampling=replace(data.sampling, prompt_logprobs=None))
        return replace(data, shared_prompt=shared.number)

    def with_logprobs(self, request: EngineRequest, first: Sample) -> Sample:
        """Gives a choice's first sample the prompt's logprobs, if a sibling has computed them."""
        shared = self.of.get(request)
        if shared is None:
            return first
        if shared.logprobs is None:
            shared.logprobs = first.prompt_logprobs
        return replace(first, prompt_logprobs=shared.logprobs)

    def began(self, request: EngineRequest, generator: Worker, now: float) -> None:
        """An attempt has begun, in which `generator` is to generate."""
        if shared := self.of.get(request):
            if shared.is_on(generator, now):
                shared.users[generator].add(request)
            elif _keeps_prompts(generator):
                assert shared.carrier is None
                shared.carrier = request

    def computed(self, request: EngineRequest, worker: Worker, now: float) -> None:
        """A prefill worker has the prompt, which makes it the best for the next handoff."""
        if (shared := self.of.get(request)) and _keeps_prompts(worker):
            shared.seen_at[worker] = now

    def arrived(self, request: EngineRequest, generator: Worker, now: float) -> None:
        """The worker that generates has the prompt, by a commit or by computing it."""
        if (shared := self.of.get(request)) and shared.carrier is request:
            shared.seen_at[generator] = now
            shared.users[generator].add(request)
            self._release(shared, now)

    def ended(self, request: EngineRequest, generator: Worker, now: float) -> None:
        """An attempt has ended. If it was still carrying the prompt, the next choice takes over."""
        if shared := self.of.get(request):
            if shared.carrier is request:
                self._release(shared, now)
            elif request in shared.users.get(generator, ()):
                shared.users[generator].remove(request)
                shared.seen_at[generator] = now

    def _release(self, shared: SharedPrompt, now: float) -> None:
        for request in reversed(shared.waiting):
            request.queued_at = now
            self._put_back(request)
            self.has_released = True
        shared.carrier, shared.waiting = None, {}
