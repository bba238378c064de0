"""Which workers can serve. A ready worker is of use only beside a peer with its fingerprint."""

from collections.abc import Iterable, Mapping

from pd_operator.api.names import Role, other_role
from pd_operator.api.status import Worker
from pd_operator.plan.evidence import Evidence
from pd_operator.plan.roster import Roster


def fingerprints(workers: Iterable[Worker]) -> set[str | None]:
    return {worker.fingerprint for worker in workers if worker.ready}


class Pairing:
    def __init__(self, rosters: Mapping[Role, Roster], evidence: Evidence, adaptive: bool) -> None:
        self._rosters = rosters
        self._evidence = evidence
        self.adaptive = adaptive

    def peer(self, roster: Roster) -> Roster:
        return self._rosters[other_role(roster.role)]

    def needs_peer(self, roster: Roster) -> bool:
        return self.peer(roster).desired > 0 and not (self.adaptive and roster.role == "decode")

    def available(self, roster: Roster, workers: Iterable[Worker]) -> list[Worker]:
        ready = [worker for worker in workers if worker.ready]
        if not self.needs_peer(roster):
            return ready
        peers = fingerprints(self.peer(roster).workers)
        return [worker for worker in ready if worker.fingerprint in peers]

    def can_serve(self, without: Worker | None = None) -> bool:
        def offered(role: Role) -> set[str | None]:
            return fingerprints(w for w in self._rosters[role].workers if w is not without)

        return bool(offered("decode") if self.adaptive else offered("decode") & offered("prefill"))

    def is_last_pair(self, worker: Worker) -> bool:
        return worker.ready and not self.can_serve(without=worker) and self.can_serve()

    def strands_too_many(self, roster: Roster, worker: Worker, peer_floor: int) -> bool:
        """Whether its going would leave peers unpaired that their pool cannot do without."""
        peer = self.peer(roster)
        others = fingerprints(other for other in roster.workers if other is not worker)
        if not worker.ready or worker.fingerprint in others or not self.needs_peer(peer):
            return False
        available = self.available(peer, peer.active)
        left = sum(other.fingerprint != worker.fingerprint for other in available)
        return left < min(len(available), peer_floor)

    def least_missed_first(self, roster: Roster, workers: list[Worker]) -> list[Worker]:
        """The unready, then the unpaired, then the least busy. Ties go against the newest."""
        available = {worker.incarnation for worker in self.available(roster, workers)}
        return sorted(
            workers,
            key=lambda w: (w.ready, w.incarnation in available, self._evidence.load(w), -w.since),
        )
