"""Writes the tables of docs/http.md from the code: `python -m tests.support.http_reference`."""

import ast
import inspect
import json
import re
from itertools import pairwise
from pathlib import Path

from pd_engine.api.dialects.body import Body
from pd_engine.api.dialects.chat import ChatBody
from pd_engine.api.dialects.completions import CompletionBody
from pd_engine.api.dialects.messages_body import MessagesBody
from pd_engine.api.dialects.openai import GenerationBody
from pd_engine.api.dialects.responses_body import ResponsesBody
from pd_engine.api.dialects.sampling import SamplingBody
from pd_engine.api.http import limits

PAGE = Path(__file__).parents[2] / "docs" / "http.md"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _values(schema):
    if options := schema.get("anyOf"):
        named = dict.fromkeys(_values(option) for option in options if option.get("type") != "null")
        return " or ".join(named)
    kind = schema.get("type", "object")
    if "maximum" in schema:
        return f"{kind}, {schema['minimum']:,.10g} to {schema['maximum']:,.10g}"
    return f"{kind}, from {schema['minimum']:g}" if "minimum" in schema else kind


def _parameters(kind, without=()):
    schemas = kind.model_json_schema()["properties"]

    def default(field):
        if field.is_required():
            return "required"
        if isinstance(field.default, Body) or field.default in (None, [], {}, ""):
            return ""
        return f"`{json.dumps(field.default)}`"

    rows = [
        [f"`{name}`", _values(schemas[name]), default(field), field.description]
        for name, field in kind.model_fields.items()
        if name not in without
    ]
    refused = [f"`{name}`" for name in kind.REFUSED if name not in without]
    table = _table(["Parameter", "Values", "Default", "Meaning"], rows)
    return f"{table}\n\nRefused: {', '.join(refused)}." if refused else table


def _limits():
    def amount(name):
        value = getattr(limits, name)
        if name.endswith("_BYTES"):
            return (
                f"{value // limits.MIB} MiB"
                if value >= limits.MIB
                else f"{value // limits.KIB} KiB"
            )
        unit = {"SECONDS": " s", "CHARACTERS": " characters"}.get(name.split("_")[-1], "")
        return f"{value:,}{unit}"

    statements = pairwise(ast.parse(inspect.getsource(limits)).body)
    rows = [
        [described.value.value, amount(assigned.targets[0].id)]
        for assigned, described in statements
        if isinstance(assigned, ast.Assign) and isinstance(described, ast.Expr)
    ]
    return _table(["What", "At most"], rows)


def current_page():
    shared = {*GenerationBody.model_fields, *GenerationBody.REFUSED}
    tables = {
        "sampling": _parameters(SamplingBody),
        "shared": _parameters(GenerationBody, SamplingBody.model_fields),
        "completions": _parameters(CompletionBody, shared),
        "chat": _parameters(ChatBody, shared),
        "responses": _parameters(ResponsesBody, SamplingBody.model_fields),
        "messages": _parameters(MessagesBody, SamplingBody.model_fields),
        "limits": _limits(),
    }
    page = PAGE.read_text()
    for name, table in tables.items():
        start, end = f"<!-- generated: {name} -->", "<!-- end -->"
        page, count = re.subn(f"{start}.*?{end}", f"{start}\n{table}\n{end}", page, flags=re.DOTALL)
        assert count == 1, f"{PAGE} has no place for the table of {name}"
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
