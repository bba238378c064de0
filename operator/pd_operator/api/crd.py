"""The CustomResourceDefinitions, derived from the models."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from pd_operator.api.names import CLUSTER_NAME_PATTERN, GROUP, MAX_CLUSTER_NAME, VERSION
from pd_operator.api.spec import PDClusterSpec, PDPoolSpec
from pd_operator.api.status import PDClusterStatus, PDPoolStatus

Schema = dict[str, Any]


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        if rules := getattr(schema["cls"], "rules", ()):
            result["x-kubernetes-validations"] = [
                {"rule": rule.cel, "fieldPath": f".{rule.field}", "message": rule.message}
                for rule in rules
            ]
        return result

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value


def structural_schema(model: type[BaseModel], *, defaults: bool) -> Schema:
    """Converts a model's JSON schema to the subset of OpenAPI that Kubernetes accepts.

    That subset has no references and no unions with null, and every node has a type.
    """
    root = model.model_json_schema(schema_generator=_WithRules)
    definitions = root.pop("$defs", {})

    def convert(source: Schema) -> Schema:
        node = dict(source)
        if "anyOf" in node:
            (kind,) = (option for option in node.pop("anyOf") if option.get("type") != "null")
            return convert(kind | node)
        if "$ref" in node:
            kind = definitions[node.pop("$ref").rpartition("/")[2]]
            optional_section = "properties" in kind and "required" not in kind
            # A section whose default is None turns a feature on, so it must stay unset.
            if defaults and optional_section and "default" not in node:
                return convert(kind | node) | {"default": {}}
            return convert(kind | node)
        node.pop("title", None)
        if not defaults or node.get("default") in (None, [], {}):
            node.pop("default", None)
        if "description" in node:
            node = {"description": " ".join(node.pop("description").split())} | node
        if "exclusiveMinimum" in node:
            node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
        if "items" in node:
            node["items"] = convert(node["items"])
        if "properties" in node:
            node["properties"] = {name: convert(kind) for name, kind in node["properties"].items()}
        values = node.pop("additionalProperties", False)
        if values is True:
            node["x-kubernetes-preserve-unknown-fields"] = True
        elif values:
            node["additionalProperties"] = convert(values)
        return node

    return convert(root)


def pdcluster_crd() -> Schema:
    status = structural_schema(PDClusterStatus, defaults=False)
    status["properties"]["conditions"] |= {
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    }
    name = {"type": "string", "pattern": CLUSTER_NAME_PATTERN, "maxLength": MAX_CLUSTER_NAME}
    ready = '.status.conditions[?(@.type=="Ready")]'
    return _crd(
        "PDCluster",
        short_name="pdc",
        description="A language model, served from a prefill pool and a decode pool.",
        properties={
            "metadata": {"type": "object", "properties": {"name": name}},
            "spec": structural_schema(PDClusterSpec, defaults=True),
            "status": status,
        },
        subresources={"status": {}},
        columns=[
            _column("Model", ".spec.model.name"),
            _column("Prefill", ".status.prefill.readyReplicas", "integer"),
            _column("Decode", ".status.decode.readyReplicas", "integer"),
            _column("Available", '.status.conditions[?(@.type=="Available")].status'),
            _column("Ready", f"{ready}.status"),
            _column("Reason", f"{ready}.reason"),
            _column("Transport", ".status.kvTransport") | {"priority": 1},
            _column("Endpoint", ".status.endpoint") | {"priority": 1},
            _column("Message", f"{ready}.message") | {"priority": 1},
        ],
    )


def pdpool_crd() -> Schema:
    return _crd(
        "PDPool",
        short_name="pdp",
        description="One pool of a PDCluster, for kubectl scale and autoscalers.",
        properties={
            "metadata": {"type": "object"},
            "spec": structural_schema(PDPoolSpec, defaults=True),
            "status": structural_schema(PDPoolStatus, defaults=False),
        },
        subresources={
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        columns=[
            _column("Desired", ".spec.replicas", "integer"),
            _column("Current", ".status.replicas", "integer"),
            _column("Ready", ".status.readyReplicas", "integer"),
            _column("Pinned", ".status.pinned", "boolean"),
        ],
    )


def _column(name: str, path: str, kind: str = "string") -> Schema:
    return {"name": name, "type": kind, "jsonPath": path}


def _crd(
    kind: str,
    *,
    short_name: str,
    description: str,
    properties: Schema,
    subresources: Schema,
    columns: list[Schema],
) -> Schema:
    singular, plural = kind.lower(), f"{kind.lower()}s"
    schema = {
        "description": description,
        "type": "object",
        "required": ["spec"],
        "properties": {"apiVersion": {"type": "string"}, "kind": {"type": "string"}} | properties,
    }
    age = _column("Age", ".metadata.creationTimestamp", "date")
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "singular": singular,
                "plural": plural,
                "shortNames": [short_name],
            },
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": subresources,
                    "additionalPrinterColumns": [*columns, age],
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }
