"""Polls /admin/fleet on each of a cluster's coordinators, and sends them assignments.

It does both in the background, so that a hung coordinator never delays the replacement of a pod.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence

import aiohttp

from pd_admin.assignments import ASSIGNMENTS_PATH, SignedAssignments
from pd_admin.fleet import FLEET_PATH, FleetView
from pd_operator.kube import kinds
from pd_operator.kube.build.owner import ADMIN_PORT
from pd_operator.kube.client import ApiError, KubeClient, in_cluster
from pd_operator.kube.kinds import Object

log = logging.getLogger(__name__)

ANSWER_SECONDS = 3


def admin_url(pod: Object) -> str:
    address = pod["status"]["podIP"]
    return (
        f"http://[{address}]:{ADMIN_PORT}" if ":" in address else f"http://{address}:{ADMIN_PORT}"
    )


class CoordinatorPoller:
    def __init__(
        self, client: KubeClient, http: aiohttp.ClientSession, on_answers: Callable[[], None]
    ) -> None:
        self._client = client
        self._http = http
        self._on_answers = on_answers
        self._answers: dict[str, FleetView | None] = {}
        self._asked_at = -math.inf
        self._asking: asyncio.Task[None] | None = None
        self._sending: dict[str, asyncio.Task[None]] = {}
        """By the pod's UID."""

    def answers(self, pods: Sequence[Object]) -> list[FleetView | None]:
        return [self._answers.get(pod["metadata"]["uid"]) for pod in pods]

    def age(self) -> float:
        return time.monotonic() - self._asked_at

    def refresh(self, pods: Sequence[Object]) -> None:
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self.poll(pods))

    async def poll(self, pods: Sequence[Object]) -> None:
        self._asked_at = time.monotonic()
        answers = await asyncio.gather(*map(self._ask, pods))
        self._answers = {pod["metadata"]["uid"]: a for pod, a in zip(pods, answers, strict=True)}
        self._on_answers()

    def assign(self, pods: Sequence[Object], signed: SignedAssignments) -> None:
        """Skips a coordinator that has not answered the last ones. A later plan repeats them."""
        self._sending = {uid: task for uid, task in self._sending.items() if not task.done()}
        for pod in pods:
            if (uid := pod["metadata"]["uid"]) not in self._sending:
                self._sending[uid] = asyncio.create_task(self._send(pod, signed.to_json()))

    def close(self) -> None:
        for task in filter(None, (self._asking, *self._sending.values())):
            task.cancel()

    async def _send(self, pod: Object, body: Object) -> None:
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                if in_cluster():
                    url = admin_url(pod) + ASSIGNMENTS_PATH
                    async with self._http.post(url, json=body, allow_redirects=False) as response:
                        response.raise_for_status()
                else:
                    proxy = f"{name}:{ADMIN_PORT}/proxy{ASSIGNMENTS_PATH}"
                    await self._client.post(kinds.POD, namespace, proxy, body)
        except (ApiError, aiohttp.ClientError, OSError) as error:
            cause = str(error) or "timed out"
            log.warning("Cannot send assignments to %s/%s: %s", namespace, name, cause)

    async def _ask(self, pod: Object) -> FleetView | None:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await (self._directly(pod) if in_cluster() else self._by_proxy(pod))
        except (ApiError, aiohttp.ClientError, OSError, ValueError):
            return None

    async def _directly(self, pod: Object) -> FleetView:
        async with self._http.get(admin_url(pod) + FLEET_PATH, allow_redirects=False) as response:
            return FleetView.model_validate_json(await response.read())

    async def _by_proxy(self, pod: Object) -> FleetView:
        """Asks through the API server, because pod addresses are unreachable from outside the
        cluster."""
        metadata = pod["metadata"]
        name = f"{metadata['name']}:{ADMIN_PORT}/proxy{FLEET_PATH}"
        return FleetView.model_validate(
            await self._client.get(kinds.POD, metadata["namespace"], name)
        )
