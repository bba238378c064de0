"""Writes the CRDs and docs/pdcluster.md. Run `python -m pd_operator.api.generate` in the checkout."""

import json
from collections.abc import Iterator
from pathlib import Path

import yaml

from pd_operator.api.crd import Schema, pdcluster_crd, pdpool_crd
from pd_operator.api.names import API_VERSION, MAX_CLUSTER_NAME

_NOTICE = "Generated from operator/pd_operator/api by `python -m pd_operator.api.generate`."
_CRD_FOLDERS = ("crds", "charts/pdcluster/files/crds")
"""The chart has its own copy, because Flux drops symbolic links when it fetches a repository."""
_INTRODUCTION = f"""\
<!-- {_NOTICE} -->
# PDCluster reference

Only `spec.model.name` is required:

```yaml
apiVersion: {API_VERSION}
kind: PDCluster
metadata:
  name: chat
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
```

The name also names the API's Service: at most {MAX_CLUSTER_NAME} lower-case letters, digits and
inner hyphens, starting with a letter. A field that is `null` is unset. `pdcluster validate FILE`
applies the same rules as the API server, with no cluster. [operations.md](operations.md) says what
happens when a field changes, and which fields `pdcluster up` ignores.
"""


def generated_files() -> dict[str, str]:
    """Returns the text of each generated file, by its path."""
    crds = [pdcluster_crd(), pdpool_crd()]
    texts = {crd["spec"]["names"]["plural"]: _yaml(crd) for crd in crds}
    files = {f"{folder}/{name}.yaml": texts[name] for folder in _CRD_FOLDERS for name in texts}
    return files | {"docs/pdcluster.md": _reference(*map(_properties, crds))}


def _yaml(crd: Schema) -> str:
    unshared = json.loads(json.dumps(crd))  # PyYAML would write anchors for shared objects.
    return (
        f"# {_NOTICE}\n{yaml.safe_dump(unshared, sort_keys=False, allow_unicode=True, width=120)}"
    )


def _properties(crd: Schema) -> Schema:
    properties: Schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    return properties


def _reference(cluster: Schema, pool: Schema) -> str:
    sections = [
        *_sections("spec", cluster["spec"]),
        *_sections("status", cluster["status"]),
        _table("PDPool", [*_rows(pool["spec"], "spec."), *_rows(pool["status"], "status.")]),
    ]
    return "\n".join([_INTRODUCTION, *sections])


def _sections(path: str, schema: Schema) -> Iterator[str]:
    """Yields one table for the plain fields and one for each object. Both pools share a table."""
    fields = schema["properties"]
    objects = {name: field for name, field in fields.items() if "properties" in field}
    plain = {name: field for name, field in fields.items() if name not in objects}
    yield _table(f"`{path}`", list(_rows({"properties": plain})))
    for name, field in objects.items():
        if name != "decode":
            title = f"`{path}.{name}`" + (f" and `{path}.decode`" if name == "prefill" else "")
            yield _table(title, list(_rows(field)))


def _table(title: str, rows: list[list[str]]) -> str:
    columns = [0, 1, 2, 3] if any(row[2] for row in rows) else [0, 1, 3]
    table = [["Field", "Type", "Default", "Meaning"], ["---"] * 4, *rows]
    lines = (f"| {' | '.join(row[column] for column in columns)} |\n" for row in table)
    return f"## {title}\n\n{''.join(lines)}"


def _rows(schema: Schema, prefix: str = "") -> Iterator[list[str]]:
    for name, field in schema.get("properties", {}).items():
        default = field.get("default", {})
        shown = "" if default == {} else f"`{json.dumps(default)}`".replace('"', "")
        required = "required" if name in schema.get("required", ()) else ""
        yield [f"`{prefix}{name}`", _type(field), shown or required, field["description"]]
        inner, step = (field["items"], "[].") if "items" in field else (field, ".")
        yield from _rows(inner, prefix + name + step)


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "items" in field:
        return "list"
    if field.get("type") == "integer" and field.get("maximum", 2**31) < 2**31 - 1:
        return f"integer, {field['minimum']} to {field['maximum']}"
    return "time" if field.get("format") == "date-time" else field.get("type", "integer or string")


if __name__ == "__main__":
    for name, text in generated_files().items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
