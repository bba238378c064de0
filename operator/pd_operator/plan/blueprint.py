"""All that a pool's workers depend on, and the revision that names it.

A revision hashes only the spec fields that differ from their defaults, never a built pod or a pin.
So neither a new operator nor a new field with a default restarts anything.
"""

import hashlib
import json
from functools import cached_property, lru_cache
from typing import Self

from pydantic import ValidationError

from pd_admin.document import Document
from pd_operator.api.names import Role
from pd_operator.api.spec import (
    KvCache,
    Model,
    PDClusterSpec,
    Pool,
    PoolRollout,
    Reference,
    Timeouts,
)
from pd_operator.api.status import PDClusterStatus

EXIT_SECONDS = 10
"""What a draining process is allowed beyond `drainSeconds`, before it is killed."""


def digest(value: object, length: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def model_source(model: Model) -> str:
    """Names the fields that decide which weights are loaded."""
    return digest([model.name, model.revision, model.volume], 8)


class Blueprint(Document):
    role: Role
    model: Model
    pool: Pool
    kv_cache: KvCache
    timeouts: Timeouts
    image_pull_secrets: list[Reference] = []
    chosen_image: str | None = None

    pinned_image: str | None = None
    pinned_model_revision: str | None = None

    @classmethod
    def of(cls, spec: PDClusterSpec, role: Role, pins: PDClusterStatus) -> Self:
        pool = spec.pool(role)
        return cls(
            role=role,
            model=spec.model,
            pool=pool.model_copy(update={"replicas": None, "rollout": PoolRollout()}),
            kv_cache=spec.kv_cache,
            timeouts=spec.timeouts,
            image_pull_secrets=spec.image_pull_secrets,
            chosen_image=spec.image,
            pinned_image=pins.engine_images.get(pool.kubernetes_device),
            pinned_model_revision=pins.model_revision,
        )

    @classmethod
    @lru_cache(maxsize=1024)  # every plan reads the same few
    def loads(cls, text: str | None) -> Self | None:
        """None also for one that a newer operator stored and this one cannot read."""
        try:
            return cls.model_validate_json(text) if text else None
        except ValidationError:
            return None

    def dumps(self) -> str:
        return json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True)

    @cached_property
    def revision(self) -> str:
        pins = {"pinned_image", "pinned_model_revision"}
        return digest(self.model_dump(exclude_defaults=True, exclude=pins), 6)

    @property
    def image(self) -> str | None:
        return self.chosen_image or self.pinned_image

    @property
    def grace_seconds(self) -> float:
        return self.timeouts.drain_seconds + EXIT_SECONDS
