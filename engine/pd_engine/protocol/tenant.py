"""Who is asking, as far as that decides whether and when a request is served."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    weight: float = 1
    priority: int | None = 0
    """Lower goes first, and its requests cannot go below this. None lets them choose freely."""
    max_concurrent_requests: int | None = None
    share: float = 1
    """Its weight, divided by that of all tenants together."""

    def priority_of(self, asked: int | None) -> int:
        if asked is None:
            return self.priority or 0
        return asked if self.priority is None else max(asked, self.priority)

    def salt(self, cache_salt: str) -> str:
        """No two tenants can arrive at the same salt, so they never share a cached prefix."""
        return cache_salt if self is ANYONE else f"{len(self.name)}:{self.name}:{cache_salt}"


ANYONE = Tenant("default", priority=None)
"""The only tenant of a fleet that has no tenants file."""


@dataclass(frozen=True, slots=True)
class Caller:
    """What all the choices of one request have in common in the queue."""

    tenant: Tenant = ANYONE
    priority: int = 0
    body_bytes: int = 0
