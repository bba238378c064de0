"""Parses and validates a JSON body, for any dialect. Cheap checks come before costly work."""

import codecs
import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any, ClassVar, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from pd_engine.api.errors import excerpt, invalid, too_large
from pd_engine.api.http import limits

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


class Body(BaseModel):
    """A JSON object that a client sends. Null means unset, and an unknown parameter is ignored.

    The OpenAPI document shows the names, docstrings and field descriptions of its subclasses, and
    the tables of docs/http.md are generated from them.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    REFUSED: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Parameters of other servers that we cannot honour, with the values that ask for nothing."""
    WHY_REFUSED: ClassVar[dict[str, str]] = {}
    """For those of them where a client can do something else instead."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_and_drop_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name, harmless in cls.REFUSED.items():
            if given.get(name) is not None and given[name] not in harmless:
                why = cls.WHY_REFUSED.get(name, "this parameter is not supported; leave it out")
                raise invalid(name, why)
        return {name: value for name, value in given.items() if value is not None}


class ModelBody(Body):
    model: str | None = Field(
        None, max_length=1024, description="A name from `/v1/models`. If unset, the served model."
    )


class QueuedBody(ModelBody):
    """A request that waits for its turn at the workers."""

    priority: int | None = Field(
        None,
        ge=-limits.PRIORITY,
        le=limits.PRIORITY,
        description="Lower goes first. If unset, the tenant's, or 0. It cannot be below the tenant's.",
    )


B = TypeVar("B", bound=BaseModel)


def at_most(limit: int) -> BeforeValidator:
    """Checks a length first. pydantic's `max_length` validates every entry before it does."""

    def check(entries: object) -> object:
        if isinstance(entries, list | dict) and len(entries) > limit:
            raise ValueError(f"should have at most {limit} entries (got {len(entries)})")
        return entries

    return BeforeValidator(check)


def only(things: str, *kinds: str, why: str = "") -> BeforeValidator:
    """Refuses any other `type` by its name, so that a client sees what it has to leave out."""

    def check(kind: object) -> object:
        if isinstance(kind, str) and kind not in kinds:
            refusal = f"{excerpt(kind)!r} {things} are not supported, only {', '.join(kinds)}"
            raise ValueError(f"{refusal}. {why}" if why else refusal)
        return kind

    return BeforeValidator(check)


def shorthand(expand: Callable[[str], object], full: Any) -> BeforeValidator:
    """Lets a string stand for a value of the type `full`."""
    return BeforeValidator(
        lambda value: expand(value) if isinstance(value, str) else value,
        json_schema_input_type=str | full,
    )


def require(body: B, *fields: str) -> B:
    """For fields that only some types of an object must have."""
    for name in fields:
        if name not in body.model_fields_set:
            raise ValueError(f"needs `{type(body).model_fields[name].alias or name}`")
    return body


def parse(kind: type[B], raw: bytes) -> B:
    return validate(kind, decode(raw))


def decode(raw: bytes) -> dict[str, Any]:
    """Reads the body as JSON whatever its Content-Type, because `curl -d` calls it a form."""
    check_structure(raw)
    try:
        given = msgspec.json.decode(_with_whole_characters(raw.removeprefix(codecs.BOM_UTF8)))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(None, f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise invalid(None, "the body should be a JSON object")
    return given


def _with_whole_characters(raw: bytes) -> bytes:
    """JavaScript cuts strings between the halves of an emoji. Such a half becomes U+FFFD."""
    # `sub` would hold the GIL throughout, and take 100 bytes for each of a million matches.
    mended = None
    for half in _LONE_SURROGATE.finditer(raw.replace(b"\\\\", b"__")):
        mended = mended or bytearray(raw)
        mended[half.start() : half.end()] = rb"\ufffd"
    return bytes(mended) if mended else raw


def check_structure(raw: bytes) -> None:
    """Measures JSON without parsing it, because a parsed body can take fifty times its size."""
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    too_many = f"the body has more than {limits.JSON_NODES} strings, arrays and objects"
    strings = marks.count(b'"') // 2
    if strings > limits.JSON_NODES:
        raise too_large(None, too_many)
    outside_strings = b"".join(marks.split(b'"')[::2])
    if outside_strings.count(b",") >= limits.JSON_VALUES:
        raise too_large(None, f"the body has more than {limits.JSON_VALUES} values")
    brackets = outside_strings.replace(b",", b"")
    if strings + len(brackets) // 2 > limits.JSON_NODES:
        raise too_large(None, too_many)
    if max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)), default=0) > limits.NESTING:
        raise invalid(None, f"the body is nested more than {limits.NESTING} levels deep")


def validate(kind: type[B], given: dict[str, Any]) -> B:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_context=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{excerpt(step)}" for step in fault["loc"])
    param = "".join(steps).removeprefix(".").removesuffix(".[key]")
    if fault["type"] == "missing":
        raise invalid(param, "is required")
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if fault["type"] == "model_type":
        message = "should be an object"
    named = isinstance(fault["input"], str) and message.startswith(repr(fault["input"]))
    if isinstance(fault["input"], str | int | float) and not named:
        message += f" (got {excerpt(msgspec.json.encode(fault['input']).decode())})"
    raise invalid(param, message[0].lower() + message[1:])
