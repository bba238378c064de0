"""The oldest libraries that pyproject.toml allows can run a fleet. It downloads them from PyPI.

torch keeps its installed version, because PyPI has only its CUDA builds.
"""

import json
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.checkpoints import REAL_MODEL
from tests.support.up import Up

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
NEEDS = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["engine"])
FLOORS = {
    canonicalize_name(need.name): Version(bound.version)
    for need in NEEDS
    for bound in need.specifier
    if bound.operator == ">=" and need.name != "torch"
}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
IMPORT_THE_OPERATOR = """
import importlib, pkgutil, pd_operator
for module in pkgutil.walk_packages(pd_operator.__path__, "pd_operator."):
    importlib.import_module(module.name)
"""


def test_a_fleet_serves_with_every_library_at_its_floor(tmp_path, monkeypatch):
    folder = tmp_path / "floors"
    pins = [f"{name}=={floor}" for name, floor in FLOORS.items()]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--no-compile"]
    subprocess.run([*pip, "--target", folder, *pins], check=True)
    found = {canonicalize_name(d.name): Version(d.version) for d in distributions(path=[folder])}
    assert FLOORS.items() <= found.items()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    subprocess.run([sys.executable, "-c", IMPORT_THE_OPERATOR], check=True)

    spec = {
        "model": {"name": REAL_MODEL, "maxContextTokens": 1024},
        "timeouts": {"peerSeconds": 60},
    }
    with Up(tmp_path, spec) as up, httpx.Client(timeout=120) as http:

        def ask(**fields):
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            body = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 24}
            answer = http.post(f"{up.url}/v1/chat/completions", json=body | fields)
            assert answer.is_success, answer.text
            return answer.json()["choices"][0]["message"]["content"]

        assert "Paris" in ask()
        form = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
        assert json.loads(ask(response_format=form)) == {"city": "Paris"}
        for url in up.admin_url, up.dashboard_url.rstrip("/"):
            assert "pdcluster_" in http.get(f"{url}/metrics").raise_for_status().text
        assert "/v1/completions" in http.get(f"{up.url}/openapi.json").json()["paths"]
        assert up.stop() == 0 and "Traceback" not in up.output
