"""What a rank sees of a transport. Get one from `pd_engine.transport.factory.open_transport`.

A transport serves this rank's cache to other workers and reads theirs into it, on threads of its
own. It is never closed: a read cannot be cancelled, so it ends with the process.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from pd_engine.protocol.commands import Read, ReadEnded
from pd_engine.protocol.topology import Source


class Transport(Protocol):
    """Any thread may call any method. None but `digests` blocks."""

    @property
    def name(self) -> str:
        """`Nixl` or `Tcp`."""

    @property
    def endpoint(self) -> bytes:
        """This rank's entry in `Source.endpoints`."""

    def add_source(self, source: Source) -> None:
        """Makes no contact yet. Adding a source that is already known changes nothing."""

    def forget_source(self, incarnation: str) -> None: ...

    def read(self, read: Read, on_end: Callable[[ReadEnded], None]) -> None:
        """Reads this rank's shard of the blocks, and never raises.

        `on_end` is called exactly once, on any thread, when no byte of the read can land any more,
        from any source rank. While a source is frozen that may be never.
        """

    def digests(self, blocks: Sequence[int]) -> list[bytes]:
        """For each block, the checksums of this rank's cells.

        The step that wrote them must have finished on the device, since this waits for no stream.
        """
