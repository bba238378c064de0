"""The sdist, the wheel and a git URL each give a working pdcluster, far from the checkout.

Each test's environment has only what the package declares that it needs. Those distributions are
linked in from the present environment, and pip runs with no index, so nothing is downloaded.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement

from tests.support.checkpoints import tiny_llama
from tests.support.reference import assert_greedy, random_prompt
from tests.support.up import Up

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BASE = PROJECT["dependencies"]
ENGINE = BASE + PROJECT["optional-dependencies"]["engine"]
OFFLINE = ["--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def files():
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return {name for name in listed.splitlines() if (ROOT / name).is_file()}


@pytest.fixture(scope="module")
def repository(files, tmp_path_factory):
    """The working tree as a commit, without anything that an earlier build has left in it."""
    folder = tmp_path_factory.mktemp("repository")
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in ["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]:
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    build = f"from setuptools.build_meta import build_sdist; build_sdist({str(folder)!r})"
    run(sys.executable, "-c", build, cwd=repository)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """Built from the sdist, which must therefore have all that a build needs."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-deps", "--wheel-dir", folder, sdist)
    return next(folder.glob("*.whl"))


def closure(requirements):
    """The names of the distributions that pip would install for these requirements."""
    seen, pending = set(), [(Requirement(text), "") for text in requirements]
    while pending:
        need, wanted_for = pending.pop()
        if need.marker is None or need.marker.evaluate({"extra": wanted_for}):
            found = distribution(need.name)
            for extra in {"", *need.extras}:
                if (found.name, extra) not in seen:
                    seen.add((found.name, extra))
                    pending += [(Requirement(text), extra) for text in found.requires or []]
    return {name for name, _ in seen}


def install(folder, package, needs):
    """Returns the new environment's `bin`."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/python*/site-packages"))
    for found in map(distribution, closure(needs)):
        for top in {path.parts[0] for path in found.files} - {"..", "__pycache__"}:
            if not (site / top).is_symlink():
                (site / top).symlink_to(found.locate_file(top))
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", *OFFLINE, package)
    return folder / "bin"


def alone_with(scripts):
    """An environment in which the checkout's own `pd-engine` cannot be found."""
    return os.environ | {"PATH": f"{scripts}{os.pathsep}{os.defpath}", "PYTHONPATH": ""}


def test_the_sdist_carries_every_file(files, sdist):
    with tarfile.open(sdist) as archive:
        carried = {name.partition("/")[2] for name in archive.getnames()}
    assert {name for name in files if not name.startswith(".")} - carried == set()


def test_the_wheel_carries_every_package_whole_and_the_native_kernels(files, wheel):
    carried = set(zipfile.ZipFile(wheel).namelist())
    sources = {name for name in files if name.startswith(("common/", "engine/", "operator/"))}
    assert {name.partition("/")[2] for name in sources if "/csrc/" not in name} - carried == set()
    native = any(name.startswith("pd_engine/kernels/_native.abi3") for name in carried)
    assert native == (platform.machine() in ("x86_64", "aarch64"))


def test_the_base_install_has_no_torch_and_up_says_what_to_install(wheel, tmp_path):
    assert "torch" not in closure(BASE)
    scripts = install(tmp_path / "venv", wheel, BASE)
    manifest = shutil.copy(ROOT / "examples" / "smollm.yaml", tmp_path)
    assert PROJECT["version"] in run(scripts / "kubectl-pdcluster", "--version", cwd=tmp_path)
    run(scripts / "pdcluster", "validate", manifest, cwd=tmp_path)
    everything = (
        "import importlib, pkgutil, pd_operator as package\n"
        "for module in pkgutil.walk_packages(package.__path__, 'pd_operator.'):\n"
        "    importlib.import_module(module.name)"
    )
    run(scripts / "python", "-c", everything, cwd=tmp_path)

    command = [scripts / "pdcluster", "up", manifest]
    refused = subprocess.run(
        command, cwd=tmp_path, env=alone_with(scripts), capture_output=True, text=True, timeout=60
    )
    assert refused.returncode != 0
    assert "pdcluster[engine]" in refused.stderr
    assert "Traceback" not in refused.stderr


@pytest.mark.parametrize("origin", ["wheel", "repository"])
def test_up_serves_an_answer_and_the_dashboard(origin, request, tmp_path, monkeypatch):
    path = request.getfixturevalue(origin)
    url = path.as_uri() if origin == "wheel" else f"git+file://localhost{path}"
    needs = ENGINE if origin == "wheel" else [*ENGINE, "setuptools"]
    scripts = install(tmp_path / "venv", f"pdcluster[engine] @ {url}", needs)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tests.support.up.PDCLUSTER", str(scripts / "pdcluster"))
    with Up(tmp_path, env=alone_with(scripts)) as up:
        prompt = random_prompt(40)
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
        answer = httpx.post(f"{up.url}/v1/completions", json={"model": "chat", **body}, timeout=120)
        assert_greedy(tiny_llama(), prompt, answer.json()["choices"][0]["token_ids"])
        page = httpx.get(up.dashboard_url, timeout=120).raise_for_status()
        assets = re.findall(r'(?:src|href)="([^"#:]+)"', page.text)
        assert assets
        for asset in assets:
            httpx.get(page.url.join(asset), timeout=120).raise_for_status()
        assert {Path(process.cmdline()[0]).parent for process in up.descendants()} == {scripts}
        assert up.stop() == 0
