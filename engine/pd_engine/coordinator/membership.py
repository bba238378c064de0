"""Which workers a coordinator knows, in what state, and in which cohort."""

from pd_engine.coordinator.cohort import Cohort
from pd_engine.coordinator.effects import Effect, Send
from pd_engine.coordinator.worker import Worker, WorkerState
from pd_engine.protocol import messages

LOST_LISTED_SECONDS = 300


class Membership:
    def __init__(self, effects: list[Effect]) -> None:
        self.workers: dict[int, Worker] = {}
        """By session."""
        self.lost: dict[str, Worker] = {}
        """By name. These get no work, and are kept only for `/admin/fleet` and the metrics."""
        self.cohorts: dict[str, Cohort] = {}
        """By fingerprint, oldest first."""
        self.awaiting_model = 0
        """How many requests are waiting for the first worker to join. They count as queued."""
        self._effects = effects

    def cohort(self, worker: Worker) -> Cohort:
        return self.cohorts[worker.serves.source.fingerprint]

    def find(self, incarnation: str) -> Worker | None:
        return next((w for w in self.workers.values() if w.hello.incarnation == incarnation), None)

    def join(self, session: int, hello: messages.Hello, now: float) -> None:
        worker = self.workers[session] = Worker(session, hello, joined_at=now)
        lost = self.lost.pop(hello.name, None)
        if lost and lost.hello.incarnation == hello.incarnation:
            worker.rejoins, worker.lost_reason = lost.rejoins + 1, lost.lost_reason

    def offered(self, worker: Worker, offer: messages.Offer) -> None:
        worker.offer = offer
        if worker.state is WorkerState.STARTING:
            worker.state = WorkerState.READY
            fingerprint = offer.source.fingerprint
            cohort = self.cohorts.setdefault(fingerprint, Cohort(fingerprint, offer.block_size))
            cohort.add(worker)
            self._ask_for_assets(cohort)

    def switched(self, worker: Worker, hello: messages.Hello) -> None:
        """Moves a worker to the pool of its new role, with what is known of its prefix cache."""
        if worker.state is not WorkerState.READY:
            worker.hello = hello
            return
        cohort, prefixes = self.cohort(worker), set(worker.prefixes)
        cohort.remove(worker)
        worker.hello, worker.prefixes = hello, prefixes
        cohort.add(worker)

    def cache_updated(self, worker: Worker, update: messages.CacheUpdate) -> None:
        if worker.state is WorkerState.READY:
            self.cohort(worker).pool(worker).update_prefixes(worker, update)
        elif worker.state is WorkerState.STARTING:
            worker.prefixes.update(update.gained)

    def assets_given(self, worker: Worker, given: messages.AssetsGiven) -> None:
        if cohort := worker.offer and self.cohorts.get(worker.offer.source.fingerprint):
            cohort.assets = cohort.assets or given.assets

    def withdraw(self, worker: Worker, state: WorkerState) -> None:
        """Marks a worker as draining or lost, and takes it out of its pool."""
        was_ready, worker.state = worker.state is WorkerState.READY, state
        if was_ready:
            self.cohort(worker).remove(worker)
            self._ask_for_assets(self.cohort(worker))

    def leave(self, worker: Worker, reason: str, now: float) -> None:
        self.withdraw(worker, WorkerState.LOST)
        del self.workers[worker.session]
        replaced = any(other.name == worker.name for other in self.workers.values())
        if not worker.sent_goodbye and not replaced:
            worker.lost_at, worker.lost_reason = now, reason
            self.lost[worker.name] = worker
        incarnation = worker.hello.incarnation
        for reader in self.workers.values():
            if reader.pairs.pop(incarnation, None):
                self._effects.append(Send(reader.session, messages.Forget(incarnation)))

    def say_goodbye_if_idle(self, worker: Worker) -> None:
        """Tells a draining worker that it may exit, once all of its replies have arrived."""
        if worker.state is WorkerState.DRAINING and not worker.routes and not worker.sent_goodbye:
            worker.sent_goodbye = True
            self._effects.append(Send(worker.session, messages.Goodbye()))

    def expire(self, now: float) -> None:
        """Forgets workers that were lost long ago, and cohorts with neither workers nor requests.

        The last cohort is always kept, so that new requests can queue until its workers return.
        """
        self.lost = {n: w for n, w in self.lost.items() if now - w.lost_at < LOST_LISTED_SECONDS}
        in_use = {w.offer.source.fingerprint for w in self.workers.values() if w.offer}
        for fingerprint, cohort in list(self.cohorts.items()):
            if fingerprint not in in_use and not cohort.queue and len(self.cohorts) > 1:
                del self.cohorts[fingerprint]

    def _ask_for_assets(self, cohort: Cohort) -> None:
        """Asks one worker for the tokenizer files, and another if that one leaves without answering."""
        asked = cohort.asked_for_assets
        if (
            cohort.assets is None
            and cohort.workers
            and not (asked and asked.state is WorkerState.READY)
        ):
            cohort.asked_for_assets = cohort.workers[0]
            self._effects.append(Send(cohort.workers[0].session, messages.AssetsWanted()))
