"""`make gpu-bundle`: one archive that runs `pd-engine doctor --full` on a GPU host with no network.

It holds this project's wheel and those of its dependencies that host-packages.txt does not list, in
the versions that are installed here, which are the ones that the tests have run with.
"""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NAME = "pdcluster-gpu-bundle"
MAX_BYTES = 52 * 2**20

_PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
_PYTHON = "3.12"
_MARKERS = {"python_version": _PYTHON, "python_full_version": f"{_PYTHON}.0"}
_PLATFORMS = [f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 35)] + ["manylinux2014_x86_64"]
_NOT_NEEDED = {"kopf", "kubernetes", "rich", "typer", "nixl-cu12"}
"""What only the operator imports, and NIXL's build for the other CUDA version."""
_UNUSED_IN_NIXL = ("nixl_ep", "nixl_cu13.scripts/", "/headers/", "/include/", "libucx_perftest")
"""Its expert-parallel kernels, sample programs and headers, which are over half of its size."""


def host_packages() -> set[str]:
    lines = (HERE / "host-packages.txt").read_text().splitlines()
    return {line for line in lines if line and not line.startswith("#")}


def _carried_versions() -> list[str]:
    project = _PYPROJECT["project"]
    roots = project["dependencies"] + project["optional-dependencies"]["engine"]
    left_out, pins = host_packages() | _NOT_NEEDED, set()
    pending, seen = [(Requirement(text), "") for text in roots], set()
    while pending:
        need, wanted_for = pending.pop()
        name = canonicalize_name(need.name)
        applies = need.marker is None or need.marker.evaluate(_MARKERS | {"extra": wanted_for})
        if applies and name not in left_out:
            installed = distribution(name)
            pins.add(f"{name}=={installed.version}")
            for extra in {"", *need.extras}:
                if (name, extra) not in seen:
                    seen.add((name, extra))
                    pending += [(Requirement(text), extra) for text in installed.requires or []]
    return sorted(pins)


def _pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def _build_project(scratch: Path, wheels: Path) -> None:
    """From a copy, since setuptools would also pack whatever an earlier build left in build/."""
    source = scratch / "source"
    ignored = shutil.ignore_patterns("__pycache__", "*.so")
    for folder in _PYPROJECT["tool"]["setuptools"]["packages"]["find"]["where"]:
        shutil.copytree(ROOT / folder, source / folder, ignore=ignored)
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / file, source)
    stable_abi = "--config-settings=--build-option=--py-limited-api=cp311"
    _pip("wheel", "--no-deps", stable_abi, "--wheel-dir", wheels, source)


def _slim(wheel: Path) -> None:
    def is_used(path: str) -> bool:
        return not any(part in path for part in _UNUSED_IN_NIXL)

    whole = wheel.rename(wheel.with_suffix(".whole"))
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(wheel, "w") as new:
        for entry in (entry for entry in old.infolist() if is_used(entry.filename)):
            content = old.read(entry)
            if entry.filename.endswith(".dist-info/RECORD"):
                lines = content.decode().splitlines(keepends=True)
                content = "".join(filter(is_used, lines)).encode()
            new.writestr(entry, content, zipfile.ZIP_DEFLATED)
    whole.unlink()


def build(output: Path) -> Path:
    output.mkdir(parents=True, exist_ok=True)
    archive = output / f"{NAME}.tar.gz"
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, NAME)
        wheels = bundle / "wheels"
        wheels.mkdir(parents=True)
        _build_project(Path(scratch), wheels)
        target = [f"--python-version={_PYTHON}", *(f"--platform={tag}" for tag in _PLATFORMS)]
        _pip(
            "download",
            "--no-deps",
            "--only-binary=:all:",
            *target,
            "--dest",
            wheels,
            *_carried_versions(),
        )
        _slim(next(wheels.glob("nixl_cu13-*.whl")))
        for file in ("run-doctor", "host-packages.txt"):
            shutil.copy(HERE / file, bundle)
        with tarfile.open(archive, "w:gz", compresslevel=1) as packed:
            packed.add(bundle, NAME)
    return archive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=ROOT / "dist", help="a folder")
    output = parser.parse_args().output
    if sys.platform != "linux":
        sys.exit("The bundle is built on Linux, since NIXL is installed nowhere else.")
    archive = build(output)
    size = archive.stat().st_size
    print(f"{archive} is {size / 2**20:.1f} MiB.")
    if size >= MAX_BYTES:
        sys.exit(f"That is over {MAX_BYTES >> 20} MiB: leave more out, in {Path(__file__).name}.")
    print(f"On the GPU host: tar -xzf {archive.name} && {NAME}/run-doctor")


if __name__ == "__main__":
    main()
