"""Prepares the source of this checkout, or of another commit, to be run from this environment."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from benchmarks.server import OUTPUT, BenchmarkError

ROOT = Path(__file__).resolve().parents[1]


def export(revision: str) -> Path:
    """Returns a folder with that commit's files and its own native kernels. It is built only once."""
    commit = _run(ROOT, "git", "rev-parse", "--verify", f"{revision}^{{commit}}").strip()
    folder = (OUTPUT / "commits" / commit).resolve()
    if not folder.exists():
        print(f"Building {revision} in {folder}", file=sys.stderr)
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        _run(ROOT, "git", "archive", "--output", draft / "source.tar", commit)
        _run(draft, "tar", "--extract", "--file", "source.tar")
        _run(draft, sys.executable, "setup.py", "build_ext", "--inplace")
        draft.rename(folder)
    return folder


def environment(folder: Path) -> dict[str, str]:
    """Returns the variables that make a process import its packages from `folder`."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())
    sources = [folder / name for name in project["tool"]["setuptools"]["packages"]["find"]["where"]]
    if not any(folder.glob("engine/pd_engine/kernels/_native*.so")):
        raise BenchmarkError(
            f"the native kernels are not built in {folder}; is there a C compiler?"
        )
    # Otherwise one side might start from bytecode while the other has to compile its source.
    _run(folder, sys.executable, "-m", "compileall", "-q", *sources)
    return {"PYTHONPATH": ":".join(map(str, sources))}


def _run(folder: Path, *command: str | Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"`{' '.join(map(str, command))}` failed: {done.stderr[-2000:]}")
    return done.stdout
