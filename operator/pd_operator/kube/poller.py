"""Polls /admin/fleet on each of a cluster's coordinators.

It polls in the background, so that a hung coordinator never delays the replacement of a pod.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

import aiohttp

from pd_admin.fleet import FLEET_PATH, FleetView
from pd_operator.kube import kinds
from pd_operator.kube.build.owner import ADMIN_PORT
from pd_operator.kube.client import ApiError, KubeClient, in_cluster
from pd_operator.kube.kinds import Object

ANSWER_SECONDS = 3


def admin_url(pod: Object) -> str:
    return f"http://{pod['status']['podIP']}:{ADMIN_PORT}"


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

    def close(self) -> None:
        if self._asking:
            self._asking.cancel()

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
