"""The base of the spec's models, which treat nulls and numbers as the API server does."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, ClassVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    WithJsonSchema,
    model_validator,
)

from pd_admin.document import Document


@dataclass(frozen=True)
class Rule:
    """A check across fields, written in CEL for the API server.

    Each rule has a Python validator beside it that checks the same. The API server also runs the
    rule on the section's default, `{}`, so it must begin with `has`.
    """

    cel: str
    field: str
    message: str


class RuleError(ValueError):
    """A model's validator raises this to say which of the model's fields is wrong."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Section(Document):
    """A part of a manifest, which accepts exactly what the API server would."""

    model_config = ConfigDict(extra="forbid", strict=True, validate_by_name=False)
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _read_as_the_api_server_does(cls, data: object) -> object:
        """Treats null as unset, and a float such as 2.0 as an integer."""
        if not isinstance(data, dict):
            return data
        known = {field.alias for field in cls.model_fields.values()}
        return {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in data.items()
            if value is not None or key not in known
        }


def _unix_seconds(value: str | float) -> float:
    return round(datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value, 3)


def _rfc3339(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


Time = Annotated[
    float,
    BeforeValidator(_unix_seconds),
    PlainSerializer(_rfc3339, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]
"""A time, which is Unix seconds in Python and RFC 3339 in JSON."""
