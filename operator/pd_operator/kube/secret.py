"""The Secret with which a fleet's processes authenticate each other.

It is not watched, but read by name every `CHECK_SECONDS`. If it is deleted, it is recreated with
the same key. The key changes only if the operator restarted or failed over in between. Each pod is
annotated with its key's id, so that pods with the old key can be replaced.
"""

import base64
import hashlib
import math
import secrets
import time

from pd_operator.kube import kinds
from pd_operator.kube.build.owner import SECRET_KEY, Owner, controller_uid
from pd_operator.kube.children import ChildError
from pd_operator.kube.client import KubeClient
from pd_operator.kube.writer import Writer

CHECK_SECONDS = 30


class LinkSecret:
    def __init__(self, client: KubeClient, owner: Owner) -> None:
        self._client = client
        self._owner = owner
        self._encoded = base64.b64encode(secrets.token_urlsafe(32).encode()).decode()
        self._checked_at = -math.inf

    @property
    def key(self) -> str:
        """The key as the pods get it. It is known once `ensure` has returned."""
        return base64.b64decode(self._encoded).decode(errors="replace")

    async def ensure(self, writer: Writer) -> str:
        """Creates the Secret if it is missing. Returns the key's id, which does not reveal the key."""
        if time.monotonic() - self._checked_at > CHECK_SECONDS:
            await self._check(writer)
        return hashlib.sha256(self._encoded.encode()).hexdigest()[:8]

    async def _check(self, writer: Writer) -> None:
        owner = self._owner
        live = await self._client.get(kinds.SECRET, owner.namespace, owner.secret)
        if live is None:
            body = {"metadata": owner.metadata(owner.secret), "data": {SECRET_KEY: self._encoded}}
            live = await writer.create(kinds.SECRET, {**body, "immutable": True})
        if not live.get("data", {}).get(SECRET_KEY):
            raise ChildError(
                "NameConflict",
                f"the Secret {owner.secret} exists and has no key named {SECRET_KEY}; "
                "delete it, or give the PDCluster another name",
            )
        self._encoded = live["data"][SECRET_KEY]
        # A Secret that an earlier PDCluster owns is about to be deleted, so it is checked every
        # round.
        if controller_uid(live) in (None, owner.uid):
            self._checked_at = time.monotonic()
