"""What our models share: camelCase names, and the API server's way with nulls and numbers."""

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
    """A check across fields, in CEL for the API server. A validator beside it says the same.

    The API server also runs it on the section's default, `{}`, so it must begin with `has`.
    """

    cel: str
    field: str
    message: str


class RuleError(ValueError):
    """Raised by a model's validator, to blame one of its fields."""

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
        """Null means unset, and 2.0 is a whole number."""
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
"""Unix seconds in Python, RFC 3339 in JSON."""
