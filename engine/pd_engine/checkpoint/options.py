"""Reads `config.json` field by field, so that every complaint names its field and value."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from pd_engine.protocol.errors import Cause, FatalError

T = TypeVar("T")
N = TypeVar("N", int, float)

_QUOTED_CHARACTERS = 100
"""A refusal leaves out a value that is longer than this, and names only its key."""


def load_failed(message: str) -> FatalError:
    return FatalError(Cause.MODEL_LOAD_FAILED, message)


@dataclass(frozen=True)
class Options:
    """One JSON object of the file. `null` means unset, as it does to `transformers`."""

    fields: Mapping[str, Any]
    path: str = ""
    file: str = "config.json"

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        value = self.fields.get(name)
        if value is None:
            if default is None:
                raise load_failed(f"{self.file}: {self.path}{name} is missing")
            return default
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise self.refusal(name, f"is invalid: {error}") from None

    def positive(self, name: str, kind: type[N], default: N | None = None) -> N:
        value = self.get(name, kind, default)
        if value <= 0:
            raise self.refusal(name, "is invalid: it must be above 0")
        return value

    def section(self, name: str) -> "Options":
        return Options(self.get(name, dict, {}), f"{self.path}{name}.", self.file)

    def only(self, name: str, *implemented: object) -> None:
        """Refuses an option that is set, unless to one of the `implemented` values."""
        if self.fields.get(name) not in (None, *implemented):
            values = " or ".join(json.dumps(value) for value in implemented)
            raise self.refusal(name, "is not implemented" + (values and f"; only {values} is"))

    def each_only(self, name: str, *implemented: object) -> None:
        """As `only`, for each entry of a list. The refusal names the first entry at fault."""
        for index, value in enumerate(self.get(name, list, [])):
            entry = f"{name}[{index}]"
            Options({entry: value}, self.path, self.file).only(entry, *implemented)

    def refusal(self, name: str, reason: str) -> FatalError:
        value = json.dumps(self.fields.get(name))
        quoted = f" = {value}" if len(value) <= _QUOTED_CHARACTERS else ""
        return load_failed(f"{self.file}: {self.path}{name}{quoted} {reason}")
