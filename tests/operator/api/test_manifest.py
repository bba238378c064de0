import codecs
import json
import re
from pathlib import Path

import pytest
import yaml

from pd_operator.api.manifest import ManifestError, parse_manifests, parse_spec, read_manifests
from pd_operator.api.yaml_reader import MAX_BYTES
from tests.support.specs import ACCEPTED, EVERY_FIELD, REFUSED, manifest

ROOT = Path(__file__).parents[3]
EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))
SERVICE = "apiVersion: v1\nkind: Service\nmetadata: {name: other}\nspec: {ports: [{port: 80}]}\n"


def faults(content):
    if isinstance(content, dict):
        content = json.dumps(content)
    with pytest.raises(ManifestError) as caught:
        parse_manifests(content.encode() if isinstance(content, str) else content)
    return list(caught.value.messages)


def as_kubectl_prints(text):
    (parsed,) = parse_manifests(text.encode())
    document = yaml.safe_load(text) | {"spec": parsed.spec.to_json(), "status": {"endpoint": "x"}}
    document["metadata"] |= {
        "uid": "1-2",
        "generation": 3,
        "resourceVersion": "4",
        "namespace": "a",
    }
    listed = yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [document]})
    return listed.replace("    uid:", "    creationTimestamp: 2025-01-02T03:04:05Z\n    uid:")


VARIANTS = {
    "UTF-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16 from PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "a comment in Windows-1252": lambda text: f"# café\n{text}".encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "no last newline": str.rstrip,
    "trailing blanks": lambda text: text.replace("\n", "  \n"),
    "indented, as pasted": lambda text: re.sub(r"(?m)^", "    ", text),
    "document markers": lambda text: f"%YAML 1.1\n---\n{text}...\n",
    "helm template": lambda text: f"---\n# Source: a\n{SERVICE}---\n# Source: b\n---\n{text}---\n",
    "two files joined, with marks": lambda text: f"\ufeff{SERVICE}---\n\ufeff{text}",
    "JSON": lambda text: json.dumps(yaml.safe_load(text), separators=(",", ":")),
    "JSON with tabs": lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
    "a JSON array": lambda text: json.dumps([yaml.safe_load(text)]),
    "kubectl get -o yaml": as_kubectl_prints,
}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_ordinary_variant_reads_as_the_clean_file_does(example, variant):
    (clean,) = read_manifests(example)
    content = VARIANTS[variant](example.read_text(encoding="utf-8"))
    (varied,) = parse_manifests(content.encode() if isinstance(content, str) else content)
    assert (varied.name, varied.spec) == (clean.name, clean.spec)


def test_a_merged_anchor_may_be_overridden():
    pools = "  prefill: &pool {replicas: 2, device: Cpu}\n  decode: {<<: *pool, replicas: 3}\n"
    (parsed,) = parse_manifests((yaml.safe_dump(manifest()) + pools).encode())
    assert (parsed.spec.decode.replicas, parsed.spec.decode.device) == (3, "Cpu")


def test_a_date_stays_text_and_json_escapes_are_decoded():
    text = yaml.safe_dump(manifest()) + "    revision: 2024-08-26\n"
    assert parse_manifests(text.encode())[0].spec.model.revision == "2024-08-26"
    escaped = json.dumps(
        manifest({"model": {"name": "/models/🦙"}, "timeouts": {"peerSeconds": 1e-05}})
    )
    (parsed,) = parse_manifests(escaped.encode())
    assert (parsed.spec.model.name, parsed.spec.timeouts.peer_seconds) == ("/models/🦙", 1e-05)


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_valid_spec_is_accepted(name):
    assert len(parse_manifests(json.dumps(ACCEPTED[name]).encode())) == 1


def test_no_field_is_lost_or_changed_in_reading():
    assert parse_spec(EVERY_FIELD).model_dump(exclude_defaults=True) == EVERY_FIELD


@pytest.mark.parametrize("name", REFUSED)
def test_an_invalid_spec_gets_one_fault_that_names_its_field(name):
    document, path = REFUSED[name]
    (fault,) = faults(document)
    assert re.match(rf"{re.escape(path)}(\[0\])?: ", fault)


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        (
            {"decode": {"tensorParallel": 2, "pipelineParallel": 2, "podsPerReplica": 3}},
            "spec.decode.podsPerReplica: 3 does not divide 4 ranks "
            "(tensorParallel 2 × pipelineParallel 2); use 1, 2 or 4",
        ),
        (
            {"decode": {"tensor_paralel": 2}},
            "spec.decode.tensor_paralel: unknown field; did you mean tensorParallel?",
        ),
        ({"dtype": "float32"}, "spec.dtype: unknown field; did you mean spec.model.dtype?"),
        (
            {"routing": {"colour": 1}},
            "spec.routing.colour: unknown field; the fields here are disaggregation, maxRetries",
        ),
        (
            {"decode": {"device": "gpu"}},
            'spec.decode.device: "gpu" is not allowed; use Auto, Cpu or Cuda',
        ),
        (
            {"model": {"revision": 123}},
            "spec.model.revision: 123 is not a string; put it in quotes",
        ),
        ({"decode": {"replicas": -1}}, "spec.decode.replicas: -1 is too small; use at least 0"),
        (
            {"decode": {"tensorParallel": 4}, "autoscaling": {"maxRanks": 4}},
            "spec.autoscaling.maxRanks: 4 is too small for the smallest fleet, which has 5 ranks "
            "(1 prefill × 1 and 1 decode × 4); use at least 5",
        ),
        (
            {"autoscaling": {"attainment": 95}},
            "spec.autoscaling.attainment: 95 is too large; use at most 0.9999",
        ),
    ],
)
def test_a_fault_shows_the_way_out(spec, fault):
    assert faults(manifest(spec)) == [fault]


def test_a_misspelt_required_field_is_one_fault_and_not_two():
    document = manifest({"model": None, "modle": {"name": "a"}})
    assert faults(document) == ["spec.modle: unknown field; did you mean model?"]


def test_every_fault_of_every_cluster_is_listed():
    bad = manifest({"decode": {"replicas": -1, "device": "x"}})
    found = faults(yaml.safe_dump_all([manifest(), bad]))
    assert [fault.split(": ")[:2] for fault in found] == [
        ["PDCluster 2", "spec.decode.replicas"],
        ["PDCluster 2", "spec.decode.device"],
    ]


def bomb(link):
    levels = (f"l{n}: &l{n} {link.replace('@', f'*l{n - 1}')}\n" for n in range(1, 200))
    return "l0: &l0 {a: b}\n" + "".join(levels)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("# only a comment\n", "is empty"),
        ("just some words", "holds no PDCluster"),
        (SERVICE, "holds no PDCluster, only Service"),
        (manifest(kind="PDCluser"), 'kind: "PDCluser" is not allowed; use PDCluster'),
        (manifest(apiVersion="pdcluster.dev/v1"), "use pdcluster.dev/v1alpha1"),
        ("kind: PDCluster\nspec:\n  model:\n    name: a\n   dtype: b\n", "line 5, column 4"),
        ("kind: PDCluster\nspec:\n\tmodel: {}\n", "line 3, column 1: .* spaces, not tabs"),
        ('kind: PDCluster\nspec: "open\n\n', "begins on line 2"),
        ("kind: PDCluster\nspec: {}\nspec: {}\n", "line 3, column 1: spec is given twice"),
        ('{"kind": "PDCluster", "spec": {},\n"spec": {}}', "spec is given twice"),
        ("kind: PDCluster\nspec: *nothing\n", "line 2.*undefined alias"),
        ("kind: PDCluster\nspec: {{ .Values.spec }}\n", "helm template"),
        ("a: !!python/object/apply:os.getcwd []\n", "line 1.*constructor"),
        ("```yaml\nkind: PDCluster\n```\n", "line 1.*Markdown fence"),
        ("apiVersion:\u00a0pdcluster.dev/v1alpha1\nkind: PDCluster\n", "no-break space"),
        ("a: !!int many\n", "cannot read"),
        (b"\x89PNG\r\n\x1a\n\x00\x00", "not text"),
        (
            yaml.safe_dump(manifest()).replace("org", "café").encode("cp1252"),
            "save the file as UTF-8",
        ),
        (bomb("[@, @, @, @, @, @, @, @, @]"), "with its aliases expanded"),
        (bomb("{<<: [@, @, @, @, @, @, @, @]}"), "with its aliases expanded"),
        (bomb("[@]"), "nested more than 64 deep"),
        ("a: &a [*a]", "inside its own anchor"),
        ("[" * 1_000_000, "nested more than 64 deep|nesting depth"),
        ("[" * 500 + "]" * 500, "nested more than 64 deep"),
        (b" " * (MAX_BYTES + 1), "larger than 4 MiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_that_is_no_manifest_gets_one_message_with_the_cause(content, words):
    (fault,) = faults(content)
    assert re.search(words, fault)


@pytest.mark.parametrize("path", ["missing.yaml", ".", "/dev/zero"])
def test_a_path_that_is_no_file_is_refused(tmp_path, path):
    with pytest.raises(ManifestError, match=r"No such file|Is a directory|larger than"):
        read_manifests(tmp_path / path)


def test_a_file_cut_off_anywhere_is_read_or_refused_but_never_crashes():
    content = (ROOT / "examples/llama-70b.yaml").read_bytes()
    refused = 0
    for length in range(0, len(content), 3):
        try:
            parse_manifests(content[:length])
        except ManifestError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("b" * 16_376, "is 16385 bytes as JSON; use at most 16384"),
        ([[[[[[[[1]]]]]]]], "is nested too deeply; use at most 8 levels"),
    ],
    ids=["long", "deep"],
)
def test_config_overrides_are_limited_in_size(value, words):
    document = manifest()
    document["spec"]["model"]["configOverrides"] = {"a": value}
    [fault] = faults(document)
    assert f"spec.model.configOverrides: {words}" in fault
