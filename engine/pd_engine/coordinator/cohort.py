"""The workers that share a fingerprint, and the requests that wait for them.

Only within a cohort can KV be handed over, and a request never leaves its own. During a rollout that
changes the model there are two.
"""

from dataclasses import dataclass, field

from pd_engine.coordinator.attempt import Request
from pd_engine.coordinator.pool import Pool
from pd_engine.coordinator.worker import Worker
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.topology import Role


@dataclass(slots=True, eq=False)
class Cohort:
    fingerprint: str
    block_size: int
    context_tokens: int = 0
    """With `names`, as last seen: an empty cohort still takes requests, to wait for a replacement."""
    names: list[str] = field(default_factory=list)
    assets: Assets | None = None
    asked_for_assets: Worker | None = None
    prefill: Pool = field(default_factory=Pool)
    decode: Pool = field(default_factory=Pool)
    queue: list[Request] = field(default_factory=list)
    """In order of arrival."""
    lacks: Role = "decode"
    """The pool that had no room for the head of the queue."""

    @property
    def workers(self) -> list[Worker]:
        return self.prefill.workers + self.decode.workers

    def pool(self, worker: Worker) -> Pool:
        return self.prefill if worker.hello.role == "prefill" else self.decode

    def add(self, worker: Worker) -> None:
        self.pool(worker).add(worker)
        self._describe()

    def remove(self, worker: Worker) -> None:
        self.pool(worker).remove(worker)
        self._describe()

    def is_complete(self, adaptive: bool) -> bool:
        """Whether it has the workers that a request needs."""
        return bool(self.decode.workers and (adaptive or self.prefill.workers))

    def can_serve(self, adaptive: bool, now: float) -> bool:
        """Whether they can also reach each other."""
        pairs = ((d, p) for d in self.decode.workers for p in self.prefill.workers)
        reachable = adaptive or any(decode.can_read_from(prefill, now) for decode, prefill in pairs)
        return self.assets is not None and self.is_complete(adaptive) and reachable

    def load(self) -> float:
        sequences = len(self.queue) + sum(worker.occupancy for worker in self.decode.workers)
        return sequences / max(1, len(self.decode.workers))

    def _describe(self) -> None:
        if workers := self.workers:
            self.names = list(dict.fromkeys(name for w in workers for name in w.serves.names))
            # The least, so that a request is sized for whichever worker outlasts a rollout.
            capacities = (worker.capacity for worker in self.decode.workers)
            self.context_tokens = min(capacities, default=workers[0].serves.context_tokens)
