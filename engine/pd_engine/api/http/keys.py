"""Finds the tenant whose API key a request carries, and follows changes to the tenants file."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.types import Scope

from pd_engine.api.http import tenants_file
from pd_engine.api.http.tenants_file import TenantsError
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.tenant import ANYONE, Tenant

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5

WRONG_KEY = "the API key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key: KEY`"

Report = Callable[[Collection[str], str | None], None]
"""Is told the names of the tenants in force, and what is wrong with the file, if anything."""


def _digest(key: bytes) -> bytes:
    """Keys are looked up by digest, so that the time taken says nothing about them."""
    return hashlib.sha256(key).digest()


class Keys:
    def __init__(self, api_key: str, path: str, report: Report) -> None:
        """Raises `FatalError` for a broken file, since there is no earlier one to fall back on."""
        # A key that was read from a file may end in a newline, which no header can carry.
        self._api_key = api_key.strip()
        self._is_open = not api_key and not path
        self._path = path
        self._report = report
        self._text = b""
        self._tenants = {_digest(self._api_key.encode()): ANYONE} if self._api_key else {}
        if path:
            try:
                self._text = tenants_file.read(path)
                self._tenants = self._build(self._text)
            except TenantsError as error:
                message = f"the tenants file {path} cannot be used: {error}"
                raise FatalError(Cause.INVALID_SETTINGS, message) from None
        report(self._names(), None)

    def tenant_of(self, scope: Scope) -> Tenant | None:
        """Some clients send both headers, with a placeholder in one, so either may have the key."""
        if self._is_open:
            return ANYONE
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if tenant := self._tenants.get(_digest(key.encode("latin-1").strip())):
                return tenant
        return None

    async def follow(self) -> None:
        """Takes a change once it has been seen twice, because half a file can be a valid one."""
        seen: bytes | str = self._text
        settled = seen
        while self._path:
            await asyncio.sleep(POLL_SECONDS)
            before, seen = seen, await asyncio.to_thread(self._look)
            if seen == before != settled:
                settled = seen
                await self._take(seen)

    def _look(self) -> bytes | str:
        """The file's text, or why it cannot be read."""
        try:
            return tenants_file.read(self._path)
        except TenantsError as error:
            return str(error)

    async def _take(self, seen: bytes | str) -> None:
        try:
            if isinstance(seen, str):
                raise TenantsError(seen)
            self._tenants = await asyncio.to_thread(self._build, seen)
        except TenantsError as error:
            log.error("keeping the last good tenants, as %s is broken: %s", self._path, error)
            self._report(self._names(), str(error))
        else:
            log.info("read %d tenants from %s", len(self._names()), self._path)
            self._report(self._names(), None)

    def _build(self, text: bytes) -> dict[bytes, Tenant]:
        by_key = tenants_file.parse(text)
        if self._api_key:
            listed = (tenant for tenant in by_key.values() if tenant.name == ANYONE.name)
            by_key.setdefault(self._api_key, next(listed, Tenant(ANYONE.name)))
        return {_digest(key.encode()): t for key, t in tenants_file.with_shares(by_key).items()}

    def _names(self) -> set[str]:
        return {tenant.name for tenant in self._tenants.values()} if self._path else {ANYONE.name}
