"""Tells the leader how far a rank has come with starting, at most once for each percent."""

from collections.abc import Callable, Mapping

from pd_engine.protocol.commands import Progressed
from pd_engine.protocol.messages import Stage


class Progress:
    def __init__(self, report: Callable[[Progressed], None] = lambda _: None) -> None:
        self._report = report
        self._told: Progressed | None = None
        self._unread: dict[str, int] = {}
        self._read_bytes, self._expected_bytes = 0, 1.0

    def reach(self, stage: Stage, share: float | None = None) -> None:
        progressed = Progressed(stage, share and round(min(share, 1), 2))
        if progressed != self._told:
            self._told = progressed
            self._report(progressed)

    def begin_loading(self, tensor_bytes: Mapping[str, int], stages: int) -> None:
        """A pipeline stage reads about its share of the tensors."""
        self._unread, self._read_bytes = dict(tensor_bytes), 0
        self._expected_bytes = max(1, sum(tensor_bytes.values()) / stages)
        self.reach(Stage.LOADING, 0)

    def read(self, tensor: str) -> None:
        if size := self._unread.pop(tensor, 0):
            self._read_bytes += size
            self.reach(Stage.LOADING, self._read_bytes / self._expected_bytes)
