"""Bounds how much new work one turn of the event loop takes on.

The loop runs everything that is ready before it looks at its sockets and timers again. Left alone,
ten thousand requests that arrive together would make one turn last for seconds, and in that time no
heartbeat would be sent and no token delivered.
"""

import asyncio
from collections import deque
from collections.abc import Callable


class Pacer:
    """Work that finds this turn's allowance spent waits for a later turn, in order of arrival."""

    def __init__(self, allowance: int) -> None:
        self._allowance = self._left = allowance
        self._waiting: deque[tuple[int, Callable[[], None]]] = deque()
        self._renewal_is_due = False

    @property
    def has_room(self) -> bool:
        return self._left > 0 and not self._waiting

    def call(self, cost: int, work: Callable[[], None]) -> None:
        """Calls `work` now if there is room. Work that costs over the allowance ends its turn."""
        self._renew_soon()
        if self.has_room:
            self._left -= cost
            work()
        else:
            self._waiting.append((cost, work))

    async def wait(self, cost: int) -> None:
        turn = asyncio.Event()
        self.call(cost, turn.set)
        await turn.wait()

    def _renew_soon(self) -> None:
        if not self._renewal_is_due:
            self._renewal_is_due = True
            asyncio.get_running_loop().call_soon(self._renew)

    def _renew(self) -> None:
        self._renewal_is_due, self._left = False, self._allowance
        if self._waiting:
            self._renew_soon()
        while self._waiting and self._left > 0:
            cost, work = self._waiting.popleft()
            self._left -= cost
            work()
