"""What the repository publishes about the resource agrees with the models."""

import re
import textwrap
from pathlib import Path

import pytest
import yaml

from pd_operator.api.crd import pdcluster_crd
from pd_operator.api.generate import generated_files
from pd_operator.api.manifest import parse_manifests
from tests.support.loaded_world import LoadedWorld
from tests.support.specs import manifest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("path", generated_files())
def test_a_generated_file_is_not_stale(path):
    written = (ROOT / path).read_text(encoding="utf-8")
    assert written == generated_files()[path], "run `python -m pd_operator.api.generate`"


def test_the_crd_keeps_every_field_of_a_status():
    """The API server silently drops what the schema lacks, and the planner would forget it."""

    def check(value, schema):
        if isinstance(value, dict):
            for key, inner in value.items():
                check(inner, schema.get("additionalProperties") or schema["properties"][key])
        elif isinstance(value, list):
            for inner in value:
                check(inner, schema["items"])
        else:
            types = {str: "string", int: "integer", float: "number", bool: "boolean"}
            assert schema["type"] == types[type(value)]

    world = LoadedWorld()
    world.offer(2, 30)
    (engine,) = world.serving("decode")
    engine.kernels, engine.warnings = "torch", [{"reason": "KernelFallback", "message": "m"}]
    world.edit({"model": {"name": "crashes"}})
    world.run(4)
    status = world.status.to_json()
    assert status["decode"]["workers"][0]["warnings"]
    assert status["autoscaling"]["attainment"] and status["autoscaling"]["decode"]["busyWorkers"]
    assert "retryAt" in status["decode"]["workers"][1]
    check(
        status,
        pdcluster_crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"],
    )


def published_manifests():
    for path in sorted((ROOT / "examples").rglob("*.yaml")):
        text = path.read_text(encoding="utf-8")
        if re.search(r"(?m)^kind: PDCluster$", text):
            yield pytest.param(text, id=str(path.relative_to(ROOT)))
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        blocks = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```$", path.read_text(encoding="utf-8"))
        for number, (language, block) in enumerate(blocks, 1):
            if text := manifest_in(language, textwrap.dedent(block)):
                yield pytest.param(text, id=f"{path.name}, block {number}")


def manifest_in(language, block):
    """A whole manifest, one in a here-document, or an excerpt that begins with `spec:`."""
    if here := re.search(r"(?ms)<<-? *'?(\w+)'?[^\n]*\n(.*?^kind: PDCluster$.*?)^\1$", block):
        return here[2]
    if re.search(r"(?m)^kind: PDCluster$", block):
        return block
    if language == "yaml" and block.startswith("spec:"):
        return yaml.safe_dump(manifest(yaml.safe_load(block)["spec"]))
    return None


@pytest.mark.parametrize("text", list(published_manifests()))
def test_every_manifest_in_the_examples_and_the_manual_is_valid(text):
    assert parse_manifests(text.encode())


def test_the_chart_has_no_symbolic_link_for_flux_to_drop():
    assert [path for path in (ROOT / "charts").rglob("*") if path.is_symlink()] == []


def test_keda_never_takes_a_missing_series_for_an_idle_pool():
    objects = yaml.safe_load_all((ROOT / "examples/autoscaling/keda.yaml").read_text())
    triggers = [trigger["metadata"] for each in objects for trigger in each["spec"]["triggers"]]
    assert {trigger.get("ignoreNullValues") for trigger in triggers} == {"false"}
