"""The part of the spec that hands a worker's pods to a gang scheduler."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, WithJsonSchema

from pd_operator.api.schema import Section

_QUEUE_PATTERN = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
_MAX_QUEUE_NAME = 63


def _names_a_queue(name: str) -> str:
    if len(name) > _MAX_QUEUE_NAME or not re.fullmatch(_QUEUE_PATTERN, name):
        raise ValueError(
            f"{name[:70]!r} cannot name a queue; use at most {_MAX_QUEUE_NAME} lower-case letters, "
            "digits, and inner hyphens and dots"
        )
    return name


QueueName = Annotated[
    str,
    AfterValidator(_names_a_queue),
    WithJsonSchema({"type": "string", "pattern": _QUEUE_PATTERN, "maxLength": _MAX_QUEUE_NAME}),
]


class Scheduling(Section):
    gang: Literal["None", "Kueue", "Volcano", "Coscheduling"] = "None"
    """The gang scheduler that starts a worker's pods together or not at all. It must be installed.
    Each worker is one group, and the coordinators belong to none."""
    queue: QueueName | None = None
    """Kueue's LocalQueue or Volcano's Queue. If it is unset, it is the one named `default`. It has
    no effect with the other values of `gang`."""

    def in_effect(self) -> Self:
        return (
            self if self.gang in ("Kueue", "Volcano") else self.model_copy(update={"queue": None})
        )
