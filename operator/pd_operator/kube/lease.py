"""Elects the one operator replica that acts.

The kubernetes client's own election puts no deadline on a renewal and never gives the Lease up, and
kopf's peering pauses every replica of equal priority. As in client-go, clocks are never compared: a
Lease has expired when this process has seen it unchanged for its whole duration.
"""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime
from http import HTTPStatus

from pd_operator.kube import kinds
from pd_operator.kube.client import ApiError, KubeClient
from pd_operator.kube.kinds import Object

log = logging.getLogger(__name__)

DURATION_SECONDS = 15
RENEW_WITHIN_SECONDS = 10
RETRY_SECONDS = 2


class Lease:
    def __init__(self, client: KubeClient, namespace: str, name: str, identity: str) -> None:
        self._client = client
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._seen_version = ""
        self._seen_at = 0.0
        self._held_until = 0.0

    @property
    def held(self) -> bool:
        """This turns False before another replica can take over, even if this process was paused."""
        return time.monotonic() < self._held_until

    async def acquire(self) -> None:
        while not await self._claim():
            await asyncio.sleep(RETRY_SECONDS)

    async def keep_renewing(self) -> None:
        """Renews the Lease, and returns as soon as another replica may hold it."""
        with contextlib.suppress(TimeoutError):
            while self.held:
                async with asyncio.timeout(self._held_until - time.monotonic()):
                    await asyncio.sleep(RETRY_SECONDS)
                    await self._claim()

    async def release(self) -> None:
        """Gives the Lease up, so that the next replica need not wait for it to expire."""
        self._held_until = 0
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(RETRY_SECONDS):
                lease = await self._client.get(kinds.LEASE, self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._client.replace(kinds.LEASE, {**lease, "spec": {}})

    async def _claim(self) -> bool:
        started = time.monotonic()
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": DURATION_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        try:
            lease = await self._client.get(kinds.LEASE, self._namespace, self._name)
            if lease is None:
                metadata = {"namespace": self._namespace, "name": self._name}
                await self._client.create(kinds.LEASE, {"metadata": metadata, "spec": spec})
            elif self._is_available(lease):
                await self._client.replace(kinds.LEASE, {**lease, "spec": spec})
            else:
                self._held_until = 0
                return False
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                log.warning("Cannot claim the Lease %s/%s: %s", self._namespace, self._name, error)
            return False
        self._held_until = started + RENEW_WITHIN_SECONDS
        return True

    def _is_available(self, lease: Object) -> bool:
        if lease["metadata"]["resourceVersion"] != self._seen_version:
            self._seen_version, self._seen_at = (
                lease["metadata"]["resourceVersion"],
                time.monotonic(),
            )
        expired = time.monotonic() - self._seen_at > DURATION_SECONDS
        return expired or lease["spec"].get("holderIdentity") in (None, "", self._identity)
