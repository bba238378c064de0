"""Creates workers' pods, and tries again when the API server fails for a moment.

The planner asks for a worker only once, so what is left to create is remembered here. A pod that is
known to have been created is never created again, even if it has since been deleted.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from http import HTTPStatus

from pd_operator.kube import kinds
from pd_operator.kube.build import gang
from pd_operator.kube.build.merge import TemplateError
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.build.worker import IMAGE_GROUP, worker_pods
from pd_operator.kube.client import ApiError, KubeClient
from pd_operator.kube.groups import PodGroups
from pd_operator.kube.kinds import Object
from pd_operator.kube.writer import Writer
from pd_operator.plan.actions import CreateWorker

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 5


class MissingCrdError(Exception):
    pass


@dataclass
class _Creation:
    worker: CreateWorker
    key_id: str
    suspect_nodes: Collection[str]
    pods: list[Object] | None = None
    """The pods that are left to create, once they have been built."""
    refusal: ApiError | None = None
    """Why a pod with the default requests was refused. The rest are then tried without them."""


class Creator:
    def __init__(self, client: KubeClient, owner: Owner, wake: Callable[[], None]) -> None:
        self._client = client
        self._owner = owner
        self._wake = wake
        self._groups = PodGroups(client, owner)
        self._pending: dict[str, _Creation] = {}
        self._delay = FIRST_RETRY_SECONDS
        self._not_before = 0.0
        self._last_failure = ""
        self.refusals: dict[str, str] = {}
        """Why a worker's pod cannot be created, by the worker's incarnation."""

    @property
    def retries(self) -> dict[str, str]:
        """Why a worker's pod has not been created yet, by the worker's incarnation."""
        return dict.fromkeys(self._pending, self._last_failure) if self._last_failure else {}

    def add(self, worker: CreateWorker, key_id: str, suspect_nodes: Collection[str]) -> None:
        self._pending[worker.incarnation] = _Creation(worker, key_id, suspect_nodes)

    def keep(self, incarnations: Collection[str]) -> None:
        """Forgets all other workers, which have started, failed or been given up."""
        self._pending = {key: each for key, each in self._pending.items() if key in incarnations}
        self.refusals = {key: why for key, why in self.refusals.items() if key in incarnations}

    async def create(self, writer: Writer) -> None:
        """Creates all that it can. It wakes the reconciler when there is news or more to try."""
        if time.monotonic() < self._not_before:
            return
        failure = None
        for incarnation, creation in list(self._pending.items()):
            try:
                await self._create(writer, creation)
            except (TemplateError, MissingCrdError, ApiError) as error:
                if isinstance(error, ApiError) and not error.refused:
                    failure = error
                    if error.status in (None, HTTPStatus.TOO_MANY_REQUESTS):
                        break  # The other workers would meet the same, and wait their turn.
                    continue
                self.refusals[incarnation] = str(error)
                self._wake()
            del self._pending[incarnation]
        self._last_failure = str(failure or "")
        if failure is None:
            self._delay = FIRST_RETRY_SECONDS
            return
        seconds = max(failure.retry_seconds, self._delay)
        self._not_before = time.monotonic() + seconds
        self._delay = min(2 * self._delay, LONGEST_RETRY_SECONDS)
        asyncio.get_running_loop().call_later(seconds, self._wake)
        self._wake()

    async def sync_groups(self, writer: Writer, pods: list[Object]) -> None:
        """`pods` are those that exist. A group is also kept for those that are yet to be created."""
        if time.monotonic() >= self._not_before:
            coming = (pod for creation in self._pending.values() for pod in creation.pods or ())
            await self._groups.sync(writer, [*pods, *coming])

    async def _create(self, writer: Writer, creation: _Creation) -> None:
        if creation.pods is None:
            creation.pods = await self._build(creation)
        # The group comes first, because Volcano's webhook may refuse a pod whose group is missing.
        await self._groups.create(writer, creation.pods[0])
        while creation.pods:
            try:
                await writer.create_unless_present(kinds.POD, creation.pods[0])
            except ApiError as error:
                if not error.refused:
                    raise
                if creation.refusal:
                    if str(error) == str(creation.refusal):
                        raise
                    both = f"{creation.refusal}; without the default requests: {error}"
                    raise ApiError(error.status, both) from None
                # A LimitRange may refuse the defaults and yet give a pod without them its own.
                # Release 0.1.0 set none, so otherwise its fleets there could no longer be healed.
                plain = (await self._build(creation, default_requests=False))[-len(creation.pods) :]
                if plain == creation.pods:
                    raise
                creation.pods, creation.refusal = plain, error
            else:
                del creation.pods[0]

    async def _build(self, creation: _Creation, default_requests: bool = True) -> list[Object]:
        blueprint, serves = creation.worker.blueprint, self._client.serves
        needed = gang.NEEDED_KINDS.get(blueprint.scheduling.gang)
        if needed and not await serves(needed):
            raise MissingCrdError(
                f"the CRD {needed.plural}.{needed.group} is missing; "
                f"install {blueprint.scheduling.gang}, or change spec.scheduling.gang"
            )
        # OpenShift gives a pod a group from its namespace's range, and refuses any other.
        assigned = blueprint.model.cache_claim_name and await serves(kinds.OPENSHIFT_CONSTRAINTS)
        group = None if assigned else IMAGE_GROUP
        return worker_pods(
            self._owner,
            creation.worker,
            creation.key_id,
            creation.suspect_nodes,
            group,
            default_requests,
        )
