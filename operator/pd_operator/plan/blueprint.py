"""A blueprint is the part of the spec that one pool's workers depend on, and a revision is its
hash.

The hash covers only the fields that differ from their defaults. It never covers a built pod, or the
image and commit that the operator pinned. So neither a new operator nor a new field with a default
restarts any worker.
"""

import hashlib
import json
from functools import cached_property, lru_cache
from typing import Self

from pydantic import ValidationError

from pd_admin.document import Document
from pd_operator.api.engine import Engine
from pd_operator.api.names import Role
from pd_operator.api.scheduling import Scheduling
from pd_operator.api.spec import (
    CHAT_FIELDS,
    KvCache,
    Model,
    PDClusterSpec,
    Pool,
    PoolRollout,
    Reference,
    Timeouts,
)
from pd_operator.api.speculation import Speculation
from pd_operator.api.status import PDClusterStatus

EXIT_SECONDS = 10
"""How long a draining process may outlive `drainSeconds` before it is killed."""
_PINS = {"pinned_image", "pinned_model_revision"}
_NO_CHAT_FIELDS = {name: Model.model_fields[name].default for name in CHAT_FIELDS}


def digest(value: object, length: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def model_source(model: Model) -> str:
    """Returns a hash of the fields that decide which weights are loaded."""
    return digest([model.name, model.revision, model.volume], 8)


class Blueprint(Document):
    """All that is needed to create a worker of one pool, like a Deployment's pod template."""

    role: Role
    model: Model
    pool: Pool
    kv_cache: KvCache
    timeouts: Timeouts
    image_pull_secrets: list[Reference] = []
    chosen_image: str | None = None
    scheduling: Scheduling = Scheduling()
    speculation: Speculation = Speculation()
    engine: Engine = Engine()
    restarted_at: str | None = None

    pinned_image: str | None = None
    pinned_model_revision: str | None = None

    @classmethod
    def of(cls, spec: PDClusterSpec, role: Role, pins: PDClusterStatus) -> Self:
        pool = spec.pool(role)
        device = "Cpu" if spec.engine.name == "Vllm" else pool.kubernetes_device  # for the adapter
        return cls(
            role=role,
            model=spec.model.model_copy(update=_NO_CHAT_FIELDS),
            pool=pool.model_copy(update={"replicas": None, "rollout": PoolRollout()}),
            kv_cache=spec.kv_cache,
            timeouts=spec.timeouts,
            image_pull_secrets=spec.image_pull_secrets,
            chosen_image=spec.image,
            scheduling=spec.scheduling.in_effect(),
            speculation=spec.speculation.in_effect(),
            engine=spec.engine.in_effect(),
            restarted_at=spec.rollout.restarted_at,
            pinned_image=pins.engine_images.get(device),
            pinned_model_revision=pins.model_revision,
        )

    @classmethod
    @lru_cache(maxsize=1024)  # Every plan parses the same few texts.
    def loads(cls, text: str | None) -> Self | None:
        """Returns None if there is no text, or if a newer operator stored one that is unreadable."""
        try:
            return cls.model_validate_json(text) if text else None
        except ValidationError:
            return None

    def dumps(self) -> str:
        return json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True)

    @cached_property
    def revision(self) -> str:
        return digest(self.model_dump(exclude_defaults=True, exclude=_PINS), 6)

    def is_twin_of(self, other: Self) -> bool:
        """Whether the two differ in nothing but the role, so that one worker could be of either."""
        ours, theirs = (each.model_dump(exclude={"role", *_PINS}) for each in (self, other))
        return ours == theirs

    @property
    def image(self) -> str | None:
        return self.chosen_image or self.pinned_image

    @property
    def grace_seconds(self) -> float:
        return self.timeouts.drain_seconds + EXIT_SECONDS
