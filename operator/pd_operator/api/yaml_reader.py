"""Reads YAML or JSON in whatever form an editor, a shell, Helm or kubectl left it."""

import json
import re
from collections.abc import Hashable, Iterator
from typing import Any

import yaml

MAX_BYTES = 4 * 2**20
MAX_VALUES = 500_000
"""The most values that a file may hold, counted with every alias expanded."""
MAX_DEPTH = 64

_HINTS = {
    r"^ *\t": "indent with spaces, not tabs",
    r"^ *```": "remove the Markdown fence around the manifest",
    "\u00a0": "replace the no-break space, as pasted from a web page, with a plain one",
    r"\{\{": "if this is a Helm template, render it with `helm template` first",
}
"""Advice for a syntax error, by a pattern that the lines around the error match."""


class UnreadableError(Exception):
    """The bytes are not YAML or JSON, or they exceed one of the limits above."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Builds only values that JSON can hold, as kubectl does, and refuses duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_duplicates(node, set())
        return super().construct_document(node)


for _tag in ("timestamp", "binary", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_scalar)

# PyYAML reads all of JSON except numbers such as 1e3 and escaped surrogate pairs. Both are added
# here.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "-+0123456789"
)
_SURROGATE_PAIR = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")


def parse_documents(data: bytes) -> list[Any]:
    """Returns every object in the file, with lists of objects flattened."""
    if len(data) > MAX_BYTES:
        raise UnreadableError(f"larger than {MAX_BYTES // 2**20} MiB, which no manifest is")
    # Undecodable bytes are replaced, because a comment may be in a legacy encoding. The caller
    # refuses any value that holds a replacement character.
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\ufeff", "")
    text = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
    try:
        _measure(text)
        return list(_flatten(list(yaml.load_all(text, _Loader))))
    except yaml.MarkedYAMLError as error:
        raise UnreadableError(_locate(error, text)) from None
    except yaml.reader.ReaderError:
        raise UnreadableError("not text: it holds control characters") from None
    # A scalar does not match its tag, as in `!!int abc`.
    except (ValueError, KeyError, TypeError) as error:
        raise UnreadableError(f"holds a value that YAML cannot read: {error}") from None


def _measure(text: str) -> None:
    """Checks the limits on the parser's events, so that an oversized document is never built."""
    total = 0
    shapes: dict[str, tuple[int, int]] = {}
    open_nodes: list[tuple[str | None, int]] = []
    deepest = [0]
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            deepest.append(len(open_nodes))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), depth = open_nodes.pop(), deepest.pop()
            deepest[-1] = max(deepest[-1], depth)
            if anchor:
                shapes[anchor] = total - start, depth - len(open_nodes)
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise UnreadableError(f"the alias *{event.anchor} is inside its own anchor")
            size, height = shapes.get(event.anchor or "", (1, 0))
            total += size
            deepest[-1] = max(deepest[-1], len(open_nodes) + height)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        if total > MAX_VALUES:
            raise UnreadableError(f"more than {MAX_VALUES:,} values, with its aliases expanded")
        if deepest[-1] > MAX_DEPTH:
            raise UnreadableError(f"nested more than {MAX_DEPTH} deep")


def _refuse_duplicates(node: yaml.Node, checked: set[int]) -> None:
    if id(node) in checked or isinstance(node, yaml.ScalarNode):
        return
    checked.add(id(node))
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children = [value for _, value in node.value]
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in keys:
                    problem = f"{key.value} is given twice; remove one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                keys.add(key.value)
    for child in children:
        _refuse_duplicates(child, checked)


def _flatten(documents: list[Any]) -> Iterator[Any]:
    for document in documents:
        if isinstance(document, list):
            yield from _flatten(document)
        elif isinstance(document, dict) and str(document.get("kind")).endswith("List"):
            yield from _flatten([document.get("items")])
        elif document is not None:
            yield document


def _locate(error: yaml.MarkedYAMLError, text: str) -> str:
    mark, begun = error.problem_mark, error.context_mark
    if mark is None:
        return str(error.problem)
    message = f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}"
    nearby = "\n".join(text.split("\n")[max(mark.line - 1, 0) : mark.line + 1])
    for pattern, hint in _HINTS.items():
        if re.search(pattern, nearby, re.MULTILINE):
            return f"{message}; {hint}"
    if begun and begun.line != mark.line:
        return f"{message} ({error.context} that begins on line {begun.line + 1})"
    return message
