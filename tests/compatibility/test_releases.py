"""What was written against a release, or stored with it, still works. Mend the code, not the data."""

import json

import jsonschema
import pytest

from pd_operator.api.manifest import parse_manifests
from pd_operator.api.status import PDClusterStatus
from tests.compatibility.names import current_names, schema_of, values_schema
from tests.compatibility.stored import RELEASES, documents, hashes

RECORDS = {
    f"{release.name}, object {number}": record
    for release in RELEASES
    for number, record in enumerate(documents(release / "objects.yaml"), 1)
}
CLUSTERS = [name for name, record in RECORDS.items() if record["object"]["kind"] == "PDCluster"]


def pruned(value, schema):
    """As the API server silently drops what a schema lacks."""
    if isinstance(value, list):
        return [pruned(inner, schema["items"]) for inner in value]
    if not isinstance(value, dict) or schema.get("x-kubernetes-preserve-unknown-fields"):
        return value
    known = {
        k: schema.get("properties", {}).get(k, schema.get("additionalProperties")) for k in value
    }
    return {key: pruned(inner, known[key]) for key, inner in value.items() if known[key]}


def within(read, stored):
    """`read`, without the fields that have been added since."""
    if isinstance(read, dict) and isinstance(stored, dict):
        return {key: within(read[key], stored[key]) for key in stored if key in read}
    if isinstance(read, list) and isinstance(stored, list) and len(read) == len(stored):
        return list(map(within, read, stored))
    return read


def test_every_name_of_every_release_is_still_there(tmp_path):
    assert "0.1.0" in [release.name for release in RELEASES]
    names = current_names(tmp_path)
    for release in RELEASES:
        gone = set((release / "names.txt").read_text().splitlines()) - names
        assert not gone, "\n".join([f"{release.name} promised:", *sorted(gone)])


@pytest.mark.parametrize("name", RECORDS)
def test_the_crd_accepts_a_stored_object_and_keeps_all_of_it(name):
    body = RECORDS[name]["object"]
    jsonschema.Draft4Validator(schema_of(body)).validate(body)  # OpenAPI 3.0 follows draft 4
    assert pruned(body, schema_of(body)) | {"metadata": body["metadata"]} == body


@pytest.mark.parametrize("name", CLUSTERS)
def test_the_operator_reads_all_of_a_stored_pdcluster(name):
    body = RECORDS[name]["object"]
    (manifest,) = parse_manifests(json.dumps(body).encode())
    status = PDClusterStatus.model_validate(body.get("status", {}))
    assert within(manifest.to_json() | {"status": status.to_json()}, body) == body


@pytest.mark.parametrize("name", CLUSTERS)
def test_an_upgrade_changes_no_hash_and_so_restarts_no_pod(name):
    record = RECORDS[name]
    assert within(hashes(record["object"], record["secret"]), record["hashes"]) == record["hashes"]


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_chart_accepts_stored_values(release):
    """e2e/test_chart.py shows that each still has an effect."""
    jsonschema.validate(*documents(release / "values.yaml"), values_schema())
