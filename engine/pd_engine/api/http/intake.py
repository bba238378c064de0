"""Bounds the requests that have begun to arrive and have not yet reached the coordinator's queue.

Once a limit is reached, only the tenants that hold less than their share of it are let in. So one
tenant can use all of it while the others are idle, and cannot keep them out.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from pd_engine.api.errors import excerpt, invalid, too_large
from pd_engine.api.http import limits
from pd_engine.protocol.errors import Code, RequestError
from pd_engine.protocol.tenant import Tenant

LARGE_BODY_BYTES = 64 * limits.KIB
"""A body up to this size is still read when larger ones have used up `ARRIVING_BYTES`."""

_current: ContextVar["Ticket"] = ContextVar("ticket")


class _SharedLimit:
    def __init__(self) -> None:
        self._total = 0
        self._held: Counter[str] = Counter()

    def add(self, tenant: Tenant, amount: int) -> None:
        self._total += amount
        self._held[tenant.name] += amount
        if not self._held[tenant.name]:
            del self._held[tenant.name]

    def has_its_share(self, tenant: Tenant) -> bool:
        """Of what all tenants hold now."""
        return self._held[tenant.name] >= self._total * tenant.share

    def is_exceeded(self, tenant: Tenant, limit: int) -> bool:
        return self._total > limit and self._held[tenant.name] > max(1, limit * tenant.share)


class Intake:
    def __init__(self) -> None:
        self.bytes = _SharedLimit()
        self.requests = _SharedLimit()
        self.open = _SharedLimit()
        """Requests from their head to their end, each of which takes a connection."""
        self._arrivals = itertools.count()

    @contextmanager
    def ticket(self, tenant: Tenant) -> Iterator[None]:
        """Within the block, `Ticket.current` is this request's."""
        ticket = Ticket(self, tenant, next(self._arrivals))
        token = _current.set(ticket)
        self.open.add(tenant, 1)
        try:
            yield
        finally:
            _current.reset(token)
            self.open.add(tenant, -1)
            ticket.release()


class Ticket:
    """Whose request the running task serves, and what that request holds of the limits."""

    def __init__(self, intake: Intake, tenant: Tenant, arrival: int) -> None:
        self.tenant = tenant
        self.arrival = arrival
        self.body_bytes = 0
        self._intake = intake
        self._held_bytes = self._held_requests = 0

    @staticmethod
    def current() -> "Ticket":
        return _current.get()

    async def read_body(self, headers: Mapping[str, str], stream: AsyncIterator[bytes]) -> bytes:
        """The request counts against the limits from here until `release`, or until it ends."""
        _check_size(int(headers.get("content-length", 0)))
        if (encoding := headers.get("content-encoding", "identity")) != "identity":
            raise invalid(None, f"Content-Encoding {excerpt(encoding)!r} is not supported")
        parts = []
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for part in stream:
                    parts.append(part)
                    self._hold(len(part))
        except TimeoutError:
            raise invalid(None, f"the body did not arrive within {limits.BODY_SECONDS} s") from None
        # Only now does it take a place, so that clients which send slowly cannot take them all.
        self._held_requests = 1
        self._intake.requests.add(self.tenant, 1)
        if self._intake.requests.is_exceeded(self.tenant, limits.PREPARING_REQUESTS):
            raise RequestError(Code.OVERLOADED, "too many requests are arriving; try again later")
        return b"".join(parts)

    def release(self) -> None:
        self._intake.bytes.add(self.tenant, -self._held_bytes)
        self._intake.requests.add(self.tenant, -self._held_requests)
        self._held_bytes = self._held_requests = 0

    def _hold(self, size: int) -> None:
        self.body_bytes += size
        self._held_bytes += size
        self._intake.bytes.add(self.tenant, size)
        _check_size(self.body_bytes)
        is_large = self.body_bytes > LARGE_BODY_BYTES
        limit = limits.ARRIVING_BYTES + (0 if is_large else limits.ARRIVING_SMALL_BYTES)
        if self._intake.bytes.is_exceeded(self.tenant, limit):
            raise RequestError(Code.OVERLOADED, "too many large bodies are arriving")


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise too_large(None, f"the body is larger than {limits.BODY_BYTES} bytes")
