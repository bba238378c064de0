"""The part of the spec that turns on speculative decoding."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pd_operator.api.schema import Rule, RuleError, Section


class Speculation(Section):
    method: Literal["None", "Ngram", "Draft"] = "None"
    """Where proposed tokens come from. `Ngram` looks them up in the request's own text, and `Draft`
    runs `draftModel`. A proposal is kept only if it is the token that the model draws there."""
    max_tokens: int = Field(default=4, ge=1, le=16)
    """The most tokens that are proposed for a request in one step. A worker proposes fewer, or none,
    while they do not pay."""
    draft_model: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """A smaller model with the same tokenizer, given as `model.name` is. Only `Draft` uses it."""

    rules = (
        Rule(
            "!(has(self.method) && self.method == 'Draft' && !has(self.draftModel))",
            "draftModel",
            "must be set when method is Draft; name a smaller model with the same tokenizer",
        ),
    )

    @model_validator(mode="after")
    def _draft_has_a_model(self) -> Self:
        if self.method == "Draft" and self.draft_model is None:
            raise RuleError(self.rules[0].field, self.rules[0].message)
        return self

    def in_effect(self) -> Self:
        """Without the fields that the method does not use, so that they replace no worker."""
        if self.method == "None":
            return type(self)()
        return self if self.method == "Draft" else self.model_copy(update={"draft_model": None})
