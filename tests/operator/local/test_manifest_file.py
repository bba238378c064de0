import json

import pytest

from pd_operator.api.manifest import ManifestError, parse_spec
from pd_operator.api.status import PDClusterStatus
from pd_operator.local.gpus import least_used, must_share, visible_gpus
from pd_operator.local.manifest_file import ManifestFile, localize
from tests.support.specs import EVERY_FIELD, manifest


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps(manifest()))
    return path


def test_what_only_kubernetes_can_honour_is_named_and_left_out():
    spec, ignored = localize(parse_spec(EVERY_FIELD))
    pool = ["workerTopologyKey", "gpuResourceName", "resources", "template"]
    assert [note.split()[0].removeprefix("spec.") for note in ignored] == [
        *(f"model.{field}" for field in ("tokenSecretRef", "cacheClaimName", "volume")),
        *("engine.image", "image", "imagePullSecrets"),
        *(f"{role}.{field}" for role in ("prefill", "decode") for field in pool),
        *(
            f"coordinator.{field}"
            for field in (
                "replicas",
                "apiKeySecretRef",
                "tenantsSecretRef",
                "tlsSecretRef",
                "resources",
                "template",
            )
        ),
        "scheduling",
    ]
    assert (spec.image, spec.decode.template, spec.decode.tensor_parallel) == (None, {}, 2)
    assert localize(spec) == (spec, [])


def test_a_change_to_an_ignored_field_is_warned_of_once_and_changes_nothing(file, caplog):
    manifest_file = ManifestFile(file)
    file.write_text(json.dumps(manifest({"image": "engine:2"})))
    manifest_file.reload()
    manifest_file.reload()
    assert manifest_file.generation == 1
    assert caplog.text.count("spec.image") == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ('{"kind": "PDCluster", "spec": {"mod', "line 1"),
        (json.dumps(manifest({"decode": {"replica": 3}})), "did you mean replicas?"),
        (json.dumps(manifest(metadata={"name": "other"})), "must stay chat"),
    ],
)
def test_a_broken_file_leaves_the_spec_as_it_is_and_says_why(file, caplog, content, words):
    manifest_file = ManifestFile(file)
    spec = manifest_file.spec
    file.write_text(content)
    manifest_file.reload()
    assert (manifest_file.spec, manifest_file.generation) == (spec, 1)
    assert words in caplog.text


def test_a_file_with_two_clusters_is_refused(file):
    file.write_text(json.dumps([manifest(), manifest(metadata={"name": "other"})]))
    with pytest.raises(ManifestError, match=r"2 PDClusters \(chat, other\)"):
        ManifestFile(file)


def test_workers_share_a_gpu_only_when_there_are_too_few(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    gpus = visible_gpus()
    pair = parse_spec(manifest({"decode": {"tensorParallel": 2}})["spec"]), PDClusterStatus()
    assert [must_share(gpus[:count], *pair) for count in range(4)] == [False, True, True, False]
    assert least_used(gpus, ["4"], 2) == ["5", "6"]
    assert least_used(gpus, ["4", "5", "6", "4"], 1) == ["5"]
