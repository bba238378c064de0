"""A cohort is the workers that share a fingerprint, with the requests that are queued for them.

KV can be handed over only within a cohort, and a request never moves to another one. There is
usually one cohort, and there are two during a rollout that changes the model.
"""

from dataclasses import dataclass, field

from pd_engine.coordinator.pool import Pool
from pd_engine.coordinator.queue import FairQueue
from pd_engine.coordinator.worker import Worker
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.topology import Role


@dataclass(slots=True, eq=False)
class Cohort:
    fingerprint: str
    block_size: int
    context_tokens: int = 0
    names: list[str] = field(default_factory=list)
    """This and `context_tokens` outlive the last worker, so requests can queue for a replacement."""
    assets: Assets | None = None
    asked_for_assets: Worker | None = None
    prefill: Pool = field(default_factory=Pool)
    decode: Pool = field(default_factory=Pool)
    queue: FairQueue = field(default_factory=FairQueue)
    credit: int = 0
    """How far it is behind its share of new requests, while there are several cohorts."""
    bottleneck: Role = "decode"
    """The pool that last had no room for the first request in the queue."""

    @property
    def workers(self) -> list[Worker]:
        return self.prefill.workers + self.decode.workers

    @property
    def sequences(self) -> int:
        """How many sequences its decode workers can run at once."""
        return sum(worker.serves.max_sequences for worker in self.decode.workers)

    def pool(self, worker: Worker) -> Pool:
        return self.prefill if worker.hello.role == "prefill" else self.decode

    def add(self, worker: Worker) -> None:
        self.pool(worker).add(worker)
        self._update_names_and_limit()

    def remove(self, worker: Worker) -> None:
        self.pool(worker).remove(worker)
        self._update_names_and_limit()

    def is_complete(self, adaptive: bool) -> bool:
        """Whether it has a ready worker of each role that a request needs."""
        return bool(self.decode.workers and (adaptive or self.prefill.workers))

    def can_serve(self, adaptive: bool, now: float) -> bool:
        """Whether it is complete, has its tokenizer, and has a pair whose transfers are working."""
        pairs = ((d, p) for d in self.decode.workers for p in self.prefill.workers)
        reachable = adaptive or any(decode.can_read_from(prefill, now) for decode, prefill in pairs)
        return self.assets is not None and self.is_complete(adaptive) and reachable

    def load(self) -> float:
        """Queued sequences for each one that it can run."""
        return len(self.queue) / max(1, self.sequences)

    def _update_names_and_limit(self) -> None:
        # One request leaves an eighth of the batch to others, however many choices it has.
        self.queue.most_running = max(1, self.sequences * 7 // 8)
        if workers := self.workers:
            self.names = list(dict.fromkeys(name for w in workers for name in w.serves.names))
            # Take the smallest, so that a request still fits whichever worker a rollout leaves.
            capacities = (worker.capacity for worker in self.decode.workers)
            self.context_tokens = min(capacities, default=workers[0].serves.context_tokens)
