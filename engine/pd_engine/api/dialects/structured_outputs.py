"""vLLM's ways to constrain an answer: `structured_outputs`, and the older `guided_*` parameters."""

from typing import Annotated, Any, Self

import msgspec
from pydantic import Field, PlainValidator, model_validator

from pd_engine.api.dialects.body import Body, at_most, check_structure
from pd_engine.api.http import limits
from pd_engine.api.request import (
    AnswerChoice,
    AnswerGrammar,
    AnswerPattern,
    AnswerRegex,
    JsonObject,
)
from pd_engine.protocol.errors import RequestError


def _schema(value: object) -> object:
    if isinstance(value, str):
        try:
            check_structure(value.encode())
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RequestError) as error:
            raise ValueError(f"cannot be read as JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("should be a JSON schema, as an object or as its text")
    return value


Schema = Annotated[
    dict[str, Any], PlainValidator(_schema, json_schema_input_type=dict[str, Any] | str)
]
Choices = Annotated[list[str], Field(min_length=1), at_most(limits.ANSWER_CHOICES)]


class StructuredOutputs(Body):
    """Exactly one of these is set."""

    REFUSED = {"structural_tag": (), "whitespace_pattern": ()}

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        given = self.json_, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(value is not None for value in given) != 1:
            raise ValueError("should have exactly one of json, regex, choice and grammar")
        return self

    def constraint(self) -> JsonObject | AnswerPattern:
        if self.regex is not None:
            return AnswerRegex(self.regex)
        if self.choice is not None:
            return AnswerChoice(self.choice)
        if self.grammar is not None:
            return AnswerGrammar(self.grammar)
        return {"type": "object"} if self.json_ is None else self.json_
