"""Turns pydantic's errors into sentences that name the field, the value and the way out."""

import difflib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from pd_operator.api.schema import RuleError

Location = Sequence[int | str]

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a number",
    "bool_type": "true or false",
    "string_type": "a string",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping of fields",
}
_BOUNDS = {
    "greater_than": "is too small; use more than {gt:g}",
    "greater_than_equal": "is too small; use at least {ge:.10g}",
    "less_than_equal": "is too large; use at most {le:.10g}",
    "string_too_long": "is too long; use at most {max_length} characters",
    "too_long": "is too long; use at most {max_length} entries",
}


def describe(error: ValidationError, model: type[BaseModel], prefix: Location = ()) -> list[str]:
    details = error.errors()
    guesses = {
        detail["loc"]: _guess(model, detail["loc"])
        for detail in details
        if detail["type"] == "extra_forbidden"
    }
    messages = []
    for detail in details:
        location = detail["loc"]
        if detail["type"] == "missing" and location in guesses.values():
            continue  # The field is misspelt rather than missing, and the misspelling is reported.
        cause = detail.get("ctx", {}).get("error")
        if location in guesses:
            message = "unknown field" + _hint(model, location, guesses[location], prefix)
        elif isinstance(cause, RuleError):
            location, message = (*location, cause.field), str(cause)
        else:
            message = str(cause) if cause else _message(detail)
        messages.append(f"{_path([*prefix, *location])}: {message}")
    return messages


def _closest(word: str, words: Iterable[str]) -> str | None:
    """Finds the most similar of `words`, disregarding case, hyphens and underscores."""

    def plain(text: str) -> str:
        return text.lower().replace("_", "").replace("-", "")

    spellings = {plain(known): known for known in words}
    matches = difflib.get_close_matches(plain(word[:100]), spellings, n=1, cutoff=0.7)
    return spellings[matches[0]] if matches else None


def _message(detail: ErrorDetails) -> str:
    kind, value, context = detail["type"], detail["input"], detail.get("ctx", {})
    if kind == "missing":
        return "is required"
    if kind in _BOUNDS:
        return f"{_show(value)} {_BOUNDS[kind].format(**context)}"
    if kind in _EXPECTED:
        return f"{_show(value)} is not {_EXPECTED[kind]}{_type_hint(kind, value)}"
    if kind == "literal_error":
        return f"{_show(value)} is not allowed; use {context['expected']}".replace("'", "")
    if kind == "string_pattern_mismatch" and "://" in context["pattern"]:
        form = "in lower case and with no path, such as https://chat.example.com:8443"
        return f'{_show(value)} must be "*" or an origin {form}'
    if kind == "string_pattern_mismatch":
        forbidden = "commas" if "," in context["pattern"] else "spaces"
        return f"{_show(value)} must have no {forbidden}" if value else "must not be empty"
    return detail["msg"]


def _type_hint(kind: str, value: object) -> str:
    if kind == "string_type" and isinstance(value, int | float):
        return "; put it in quotes"
    if kind in ("int_type", "float_type", "bool_type") and isinstance(value, str):
        return "; write it with no quotes or units"
    return ""


def _hint(
    model: type[BaseModel], location: Location, guess: Location | None, prefix: Location
) -> str:
    if guess is None:
        return f"; the fields here are {', '.join(_fields(model, location[:-1]))}"
    nearby = guess[:-1] == location[:-1]
    return f"; did you mean {guess[-1] if nearby else _path([*prefix, *guess])}?"


def _guess(model: type[BaseModel], location: Location) -> Location | None:
    """Guesses which field an unknown one was meant to be.

    It looks for a similar spelling at the same level, and then for the same name at another level,
    which a wrong indent would explain.
    """
    *parent, word = location
    if field := _closest(str(word), _fields(model, parent)):
        return (*parent, field)
    same_name = [path for path in _walk(model, ()) if path[-1] == word]
    return max(same_name, key=lambda path: len(set(path) & set(parent)), default=None)


def _fields(model: type[BaseModel], location: Location) -> list[str]:
    parent = tuple(step for step in location if isinstance(step, str))
    return [path[-1] for path in _walk(model, ()) if path[:-1] == parent]


def _walk(model: type[BaseModel], parent: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for name, field in model.model_fields.items():
        path = (*parent, field.alias or name)
        yield path
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _walk(kind, path)


def _path(location: Location) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    return "".join(steps).lstrip(".")


def _show(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
