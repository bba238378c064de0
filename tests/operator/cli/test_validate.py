import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from pd_operator.cli.main import COMMANDS
from tests.support.specs import manifest
from tests.support.up import PDCLUSTER

EXAMPLES = Path(__file__).parents[3] / "examples"


def pdcluster(*arguments, **options):
    return subprocess.run([PDCLUSTER, *arguments], capture_output=True, text=True, **options)


def test_a_valid_file_exits_0_with_its_topology():
    result = pdcluster("validate", EXAMPLES / "llama-70b.yaml")
    assert (result.returncode, result.stderr) == (0, "")
    assert "1 worker; each 8 ranks (tensor 4 × pipeline 2) in 2 pods, 4 GPUs a pod" in result.stdout


def test_an_invalid_file_exits_2_with_a_line_for_each_fault():
    result = pdcluster("validate", "-", input=json.dumps(manifest({"imag": "a", "prefill": 3})))
    assert (result.returncode, result.stdout) == (2, "")
    assert sorted(result.stderr.splitlines()) == [
        "standard input: spec.imag: unknown field; did you mean image?",
        "standard input: spec.prefill: 3 is not a mapping of fields",
    ]


def test_a_typo_in_a_pod_template_is_named():
    spec = {"decode": {"template": {"spec": {"tolerattions": []}}}}
    result = pdcluster("validate", "-", input=json.dumps(manifest(spec)))
    assert result.returncode == 2
    assert "spec.decode.template.spec.tolerattions: unknown field" in result.stderr


def test_the_version_is_the_distributions():
    assert pdcluster("--version").stdout == f"pdcluster {version('pdcluster')}\n"


def test_help_lists_every_command_without_loading_the_heavy_libraries():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", PDCLUSTER, "--help"], capture_output=True, text=True
    )
    assert all(f"\n  {command} " in result.stdout for command in COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"kopf", "kubernetes", "torch"})
