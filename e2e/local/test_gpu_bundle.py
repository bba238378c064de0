"""`make gpu-bundle` gives a small archive that lacks nothing. Building it downloads wheels."""

import ast
import email
import os
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, ROOT / "tools/gpu_bundle/build.py", folder], check=True)
    [built] = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def bundle(archive, tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    return folder / "pdcluster-gpu-bundle"


@pytest.fixture(scope="module")
def wheels(bundle):
    return {parse_wheel_filename(path.name)[0]: path for path in (bundle / "wheels").iterdir()}


@pytest.fixture(scope="module")
def available(bundle, wheels):
    lines = (bundle / "host-packages.txt").read_text().splitlines()
    return {*wheels, *(line for line in lines if not line.startswith("#"))}


def test_the_archive_is_under_52_mib(archive):
    assert archive.stat().st_size < 52 * 2**20


def test_every_wheel_runs_on_python_3_12(wheels):
    for path in wheels.values():
        tags = parse_wheel_filename(path.name)[3]
        assert {tag.abi for tag in tags} <= {"none", "abi3", "cp312"}, path.name


def test_all_that_the_engine_imports_is_carried_or_on_the_host(wheels, available):
    imported = set()
    with zipfile.ZipFile(wheels["pdcluster"]) as wheel:
        own = {name.partition("/")[0] for name in wheel.namelist()}
        for name in wheel.namelist():
            if name.endswith(".py") and not name.startswith("pd_operator/"):
                for node in ast.walk(ast.parse(wheel.read(name))):
                    if isinstance(node, ast.Import):
                        imported |= {alias.name.partition(".")[0] for alias in node.names}
                    elif isinstance(node, ast.ImportFrom):
                        imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    foreign = imported - own - sys.stdlib_module_names
    assert "msgspec" in foreign
    assert [m for m in foreign if available.isdisjoint(map(canonicalize_name, providers[m]))] == []


def test_all_that_the_carried_wheels_need_is_carried_or_on_the_host(wheels, available):
    needed, python = set(), {"python_version": "3.12", "python_full_version": "3.12.0", "extra": ""}
    for path in set(wheels.values()) - {wheels["pdcluster"]}:
        with zipfile.ZipFile(path) as wheel:
            [name] = [name for name in wheel.namelist() if name.endswith(".dist-info/METADATA")]
            lines = email.message_from_bytes(wheel.read(name)).get_all("Requires-Dist", [])
        needs = [
            need
            for need in map(Requirement, lines)
            if not need.marker or need.marker.evaluate(python)
        ]
        needed |= {canonicalize_name(need.name) for need in needs}
    assert needed - available == {"nixl-cu12"}


def test_the_script_refuses_a_python_without_the_hosts_packages_and_unpacks_nothing(bundle):
    bare = os.environ | {"PYTHON": sys._base_executable, "PYTHONPATH": ""}
    refused = subprocess.run([bundle / "run-doctor"], env=bare, capture_output=True, text=True)
    assert refused.returncode == 1
    assert "set python to" in refused.stderr.lower()
    assert not (bundle / "site").exists()
