"""Decides when a new coordinator joins the Service, and so when a rollout may end an old one.

It joins once it can serve. Workers find it through DNS, whose caches can take half a minute. If no
coordinator can serve, it joins anyway, so that clients wait or get an error that says why instead of
a refused connection. For the same reason, it never leaves again.
"""

import asyncio
import http.client
from contextlib import closing

from pd_admin.fleet import FLEET_PATH, FleetView
from pd_engine.link.address import Address, Resolver

READY_ANYWAY_SECONDS = 10
ASK_SECONDS = 1
ANSWER_SECONDS = 5


class Readiness:
    def __init__(self) -> None:
        self._ready = False

    def check(self, can_serve: bool) -> bool:
        self._ready = self._ready or can_serve
        return self._ready

    async def join_unless_another_serves(self, siblings: str) -> None:
        """`siblings` is the `host:port` of all coordinators' admin ports, or empty."""
        resolver = Resolver(Address.parse(siblings)) if siblings else None
        await asyncio.sleep(READY_ANYWAY_SECONDS)
        while not self._ready and resolver and await _any_may_serve(resolver):
            await asyncio.sleep(ASK_SECONDS)
        self._ready = True


async def _any_may_serve(resolver: Resolver) -> bool:
    """While the name does not resolve, nothing is known, and no worker can find this one either."""
    found = await resolver.resolve()
    answers = await asyncio.gather(*(asyncio.to_thread(_serves, address) for address in found))
    return not found or any(answers)


def _serves(address: Address) -> bool:
    try:
        with closing(http.client.HTTPConnection(*address, timeout=ANSWER_SECONDS)) as connection:
            connection.request("GET", FLEET_PATH)
            fleet = FleetView.model_validate_json(connection.getresponse().read())
    except (OSError, ValueError, http.client.HTTPException):
        return False
    return fleet.can_serve and not fleet.draining
