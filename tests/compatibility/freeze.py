"""`python -m tests.compatibility.freeze` records this version in releases/, once and for all."""

import json
import shutil
import sys
import tempfile

import yaml

from pd_operator.api.manifest import parse_spec
from pd_operator.api.spec import PDPoolSpec
from pd_operator.kube.build import pools
from pd_operator.kube.build.owner import Owner
from tests.compatibility.names import (
    PROJECT,
    ROOT,
    current_names,
    fields,
    schema_lines,
    schema_of,
    values_schema,
)
from tests.compatibility.stored import HERE, documents, hashes
from tests.support.world import World

SECRET = {"metadata": {"name": "chat-link"}, "data": {"secret": "YW4gZXhhbXBsZQ=="}}


def _objects():
    """Manifests as they are written, and a fleet in mid-rollout as the API server stores it."""
    files = [HERE / "samples/manifests.yaml", *sorted((ROOT / "examples").glob("*.yaml"))]
    manifests = [document for file in files for document in documents(file)]
    yield from (manifest for manifest in manifests if manifest["kind"] == "PDCluster")

    world = World(manifests[0]["spec"] | {"rollout": {}}).settle()
    world.edit({"model": {"name": "crashes"}})
    world.run(4)
    spec, status = parse_spec(world.raw), world.status
    yield manifests[0] | {"spec": spec.to_json(), "status": status.to_json()}
    shown = pools.pool_status(Owner("models", "chat", "uid"), "decode", spec, status)
    yield {
        "apiVersion": manifests[0]["apiVersion"],
        "kind": "PDPool",
        "metadata": {"name": "chat-decode"},
        "spec": PDPoolSpec(replicas=3).to_json(),
        "status": shown.to_json(),
    }


def _record(body):
    if body["kind"] != "PDCluster":
        return {"object": body}
    return {"object": body, "secret": SECRET, "hashes": hashes(body, SECRET)}


def _unsampled():
    """The fields for which no value would be recorded."""
    manifests, (values,) = (documents(HERE / f"samples/{n}.yaml") for n in ("manifests", "values"))
    spec = schema_of(manifests[0])["properties"]["spec"]
    declared = {*schema_lines(spec, "spec"), *schema_lines(values_schema(), "values")}
    given = {field for manifest in manifests for field in fields(manifest["spec"], "spec")}
    return {line for line in declared if " " not in line} - given - set(fields(values, "values"))


def main():
    folder = HERE / "releases" / PROJECT["version"]
    if folder.exists():
        sys.exit(f"error: {folder.name} is frozen already; raise the version in pyproject.toml")
    if missing := _unsampled():
        sys.exit(f"error: give these a value in {HERE / 'samples'}: {', '.join(sorted(missing))}")
    with tempfile.TemporaryDirectory() as scratch:
        names = sorted(current_names(scratch))
    records = json.loads(json.dumps(list(map(_record, _objects()))))  # plain values, no aliases
    folder.mkdir(parents=True)
    (folder / "names.txt").write_text("\n".join(names) + "\n")
    (folder / "objects.yaml").write_text(yaml.safe_dump_all(records, sort_keys=False))
    shutil.copy(HERE / "samples/values.yaml", folder)


if __name__ == "__main__":
    main()
