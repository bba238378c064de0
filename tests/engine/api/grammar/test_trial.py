"""A schema that a worker could not follow is refused before it costs a prefill."""

import asyncio
import contextlib
import json
import random

import pytest

from pd_engine.api.grammar.recursion import is_endless, schemas_in
from pd_engine.api.grammar.trial import why_not_followed
from pd_engine.api.grammar_checker import GrammarChecker
from pd_engine.api.http import limits
from pd_engine.api.http.intake import Intake
from pd_engine.protocol.errors import Code
from pd_engine.protocol.tenant import Tenant
from tests.support.random_schemas import random_schema

SELF = {"$ref": "#"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def optional(count):
    return record(**{f"p{number}": {"type": "integer"} for number in range(count)})


def grammar(schema):
    return f"start: %json {json.dumps(schema)}"


@pytest.mark.parametrize(
    "schema",
    [record(["a"], a=SELF), optional(500)],
    ids=["endless", "500 optional properties"],
)
def test_a_schema_that_compiles_but_cannot_be_followed_is_a_plain_400(api, schema):
    api.coordinator.says("{}")
    answer_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    response = api.chat(response_format=answer_format, n=128)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "response_format")
    assert "ff_tokens" not in error["message"] and "left-recursive" not in error["message"]
    assert api.coordinator.requests == []


@pytest.mark.parametrize(
    ("schema", "endless"),
    [
        (record(["name", "child"], name={"type": "string"}, child=SELF), True),
        ({"type": "array", "items": SELF, "minItems": 1}, True),
        (record(["a"], a={"anyOf": [SELF, record(["b"], b=SELF)]}), True),
        ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": record(["x"], x={"allOf": [SELF]})}}, True),
        (record(child=SELF), False),
        (record(["child"], child={"anyOf": [SELF, {"type": "null"}]}), False),
        (record(["children"], children={"type": "array", "items": SELF}), False),
        (record(["child"], child=SELF) | {"type": ["object", "null"]}, False),
        (record(["child"], child={"$ref": "#anchor"}), False),
        ({"required": [{}], "properties": {}, "type": "object", "anyOf": 3, "$ref": []}, False),
    ],
)
def test_a_schema_is_endless_only_if_every_value_would_contain_itself(schema, endless):
    assert is_endless(schema) == endless


def test_the_most_choices_that_a_request_may_list_can_be_followed(api):
    api.coordinator.says("")
    choices = [f"{number}/|." for number in range(limits.ANSWER_CHOICES)]
    assert api.complete(structured_outputs={"choice": choices}).status_code == 200


def test_one_tenants_new_schemas_leave_room_for_anothers(monkeypatch):
    monkeypatch.setattr(limits, "WAITING_SCHEMAS", 2)
    busy, quiet = Tenant("busy", share=0.5), Tenant("quiet", share=0.5)

    async def check(checker, tenant, number):
        with Intake().ticket(tenant):
            await checker.check(f'start: "{number}"', "response_format")

    async def check_all():
        with contextlib.closing(GrammarChecker()) as checker:
            checks = (check(checker, each, n) for n, each in enumerate([busy, busy, busy, quiet]))
            return await asyncio.gather(*checks, return_exceptions=True)

    codes = [error and error.failure.code for error in asyncio.run(check_all())]
    assert codes == [None, None, Code.OVERLOADED, None]


def test_a_reference_that_ends_only_through_one_still_being_followed_is_not_endless():
    a, b = {"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}
    definitions = {"a": {"anyOf": [b, {"type": "null"}]}, "b": record(["a"], a=a)}
    assert not is_endless(record(["a", "b"], a=a, b=b) | {"$defs": definitions})


def test_text_in_quotes_is_not_taken_for_a_schema():
    assert list(schemas_in('start: "%json {}" %json {"const": "%json []"} /%json x/')) == [
        {"const": "%json []"}
    ]


@pytest.mark.parametrize(
    "source",
    [
        grammar(record(["a", "b"], a={"type": "string"}, b=optional(700))),
        f"start: /(?s:.*)/ <[150000]> call\ncall: {grammar(optional(700))[7:]}\nunused: /a/",
        'start: "a" start',
    ],
    ids=["nested", "after a mark", "endless text"],
)
def test_what_is_too_complex_is_found_beyond_the_first_byte(source):
    assert "too complex" in why_not_followed(source)


def test_what_a_worker_can_follow_passes():
    schemas = [optional(400), record(left=SELF, right=SELF), {}]
    schemas += [random_schema(random.Random(seed)) for seed in range(20)]
    sources = [*map(grammar, schemas), 'start: "a" <|a_token_of_the_model|>', "start: <[9]> /b+/"]
    assert [source for source in sources if why_not_followed(source)] == []
