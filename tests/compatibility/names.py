"""Every name that a program may depend on, as this checkout has them: one line of text each."""

import asyncio
import json
import subprocess
import tomllib
from enum import EnumType
from importlib import import_module
from pathlib import Path
from typing import get_args, get_type_hints
from unittest.mock import Mock

import httpx
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

from pd_engine import settings
from pd_engine.api import openapi
from pd_engine.api.admin import admin_app
from pd_engine.api.errors import STATUS
from pd_engine.api.routes import api_app
from pd_engine.protocol.errors import Cause
from pd_operator.api import names
from pd_operator.api.status import PDClusterStatus
from pd_operator.cli.main import COMMANDS
from pd_operator.dashboard.server import _Routes
from pd_operator.kube import labels
from pd_operator.metrics import Metrics
from tests.support.up import DEADLINE_SECONDS, PDCLUSTER, Up

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/pdcluster"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def crds():
    documents = (yaml.safe_load(file.read_text()) for file in (ROOT / "crds").glob("*.yaml"))
    return {crd["spec"]["names"]["kind"]: crd["spec"] for crd in documents}


def schema_of(body):
    version = body["apiVersion"].partition("/")[2]
    (served,) = (
        v for v in crds()[body["kind"]]["versions"] if v["name"] == version and v["served"]
    )
    return served["schema"]["openAPIV3Schema"]


def values_schema():
    return json.loads((CHART / "values.schema.json").read_text())


def schema_lines(schema, path, definitions=None):
    """Its fields, with their types, choices and defaults."""
    if reference := schema.get("$ref"):
        rest = dict(definitions)  # without this one, so that a recursive schema ends
        yield from schema_lines(rest.pop(reference.rpartition("/")[2], {}), path, rest)
    yield path
    yield from (f"{path} may be {json.dumps(choice)}" for choice in schema.get("enum", []))
    if "type" in schema:
        yield f"{path} has type {schema['type']}"
    if schema.get("default") not in (None, {}, []):
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    for name, inner in schema.get("properties", {}).items():
        yield from schema_lines(inner, f"{path}.{name}", definitions)
    for inner in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from schema_lines(inner, path, definitions)
    if "items" in schema:
        yield from schema_lines(schema["items"], f"{path}[]", definitions)


def fields(value, path):
    yield path
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from fields(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")


def _kubernetes():
    for kind, crd in crds().items():
        for alias in (crd["names"]["plural"], *crd["names"]["shortNames"]):
            yield f"resource {alias}.{crd['group']}"
        for version in (version for version in crd["versions"] if version["served"]):
            where = f"{kind}/{version['name']}"
            yield from fields(version["subresources"], f"subresource {where} ")
            yield from schema_lines(version["schema"]["openAPIV3Schema"], f"field {where} ")
    keys = [value for name, value in vars(names).items() if name.endswith("_LABEL")]
    yield from (f"label {key}" for key in (*keys, *labels.ADMIN_ACCESS, labels.KEY_ID_ANNOTATION))
    yield from (f"reason {cause}" for cause in Cause)
    yield from schema_lines(values_schema(), "chart value ")
    for group in yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]:
        yield from (f"alert {rule['alert']}" for rule in group["rules"] if "alert" in rule)


def _choices(hint):
    if isinstance(hint, str):
        return [hint]
    if isinstance(hint, EnumType):
        return [member.value for member in hint]
    return [choice for inner in get_args(hint) for choice in _choices(inner)]


def _commands():
    yield from (f"program {script}" for script in PROJECT["scripts"])
    for name in COMMANDS:
        app = typer.Typer(add_completion=False)
        function = app.command()(getattr(import_module(f"pd_operator.cli.{name}"), name))
        parameters = typer.main.get_command(app).params
        arguments = [each for each in parameters if each.param_type_name == "argument"]
        yield from (f"command {name} takes argument {n + 1}" for n in range(len(arguments)))
        for option in (each for each in parameters if each not in arguments):
            for flag in option.opts + option.secondary_opts:
                yield f"command {name} {flag}"
                for choice in _choices(get_type_hints(function)[option.name]):
                    yield f"command {name} {flag} {choice}"
    for kind in (settings.CoordinatorSettings, settings.WorkerSettings):
        yield from (f"variable {settings.PREFIX}{name.upper()}" for name in kind.__struct_fields__)


def _http():
    stop = asyncio.Event()
    for port, app in {"api": api_app(Mock(), "", stop), "admin": admin_app(Mock(), stop)}.items():
        for route in app.routes:
            yield from (f"route {port} {method} {route.path}" for method in route.methods)
    for route in _Routes(Mock(), Mock()).application().router.routes():
        path = route.resource.canonical
        if not path.startswith(("/api/", "/static/")):  # the dashboard's own
            yield f"route operator {route.method} {path}"
    yield from (f"error {code} has status {status}" for code, status in STATUS.items())

    document = openapi.document()
    for path, item in document["paths"].items():
        operation = item.get("post") or item["get"]
        bodies = {"request": operation.get("requestBody"), "answer": operation["responses"]["200"]}
        for side, body in bodies.items():
            schema = body["content"]["application/json"]["schema"] if body else {}
            yield from schema_lines(schema, f"{side} {path} ", document["components"]["schemas"])


def _metrics(exposition):
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples if family.name.startswith("pdcluster_") else []:
            yield f"metric {sample.name} is a {family.type}"
            yield from (f"metric {sample.name} has label {label}" for label in sample.labels)


def _operator_metrics():
    metrics = Metrics()
    metrics.replaced("models", "chat", "decode", "Crashed")
    metrics.count_workers("models", "chat", PDClusterStatus())
    return _metrics(metrics.render().decode())


def _of_a_running_fleet(folder):
    """What has no schema."""
    with Up(folder, {"timeouts": {"peerSeconds": 30}}) as up:
        client = httpx.Client(base_url=up.admin_url, timeout=DEADLINE_SECONDS)
        body = {"model": "chat", "prompt": "Once", "max_tokens": 4, "ignore_eos": True}
        client.post(f"{up.url}/v1/completions", json=body).raise_for_status()
        refusal = client.post(f"{up.url}/v1/completions", json={})
        yield from fields(refusal.json(), "answer of an error ")
        # Workers report their steps only now and then.
        up.wait_until(lambda: "pdcluster_step_seconds_count" in client.get("/metrics").text)
        yield from _metrics(client.get("/metrics").text)
        for path in ("/admin/fleet", "/admin/requests"):
            yield from fields(client.get(path).json(), f"answer {path} ")
        port = str(client.base_url.port)
        shown = subprocess.check_output([PDCLUSTER, "status", "--admin-port", port, "-o", "json"])
        yield from fields(json.loads(shown), "output of status ")


def current_names(folder):
    sources = (
        _kubernetes(),
        _commands(),
        _http(),
        _operator_metrics(),
        _of_a_running_fleet(folder),
    )
    return {" ".join(line.split()) for source in sources for line in source}
