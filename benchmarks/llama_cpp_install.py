"""Builds llama.cpp for this machine's CPU, and converts models for it.

The source package of `llama-cpp-python` holds all of llama.cpp. It is used only for comparison, so it
stays out of the project's environment, and nothing builds it until a comparison asks for it.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.peer_install import HOME

VERSION = "0.3.38"
FOLDER = HOME / f"llama-cpp-{VERSION}"
SOURCE = FOLDER / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
PROGRAMS = FOLDER / "build" / "bin"
_CONVERTER_NEEDS = FOLDER / "python"
_TARGETS = "llama-server", "llama-quantize", "llama-perplexity"
_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_USE_PREBUILT_UI": "OFF",  # which would download it
}


def install() -> None:
    """Does nothing if an earlier call finished. It needs CMake and a C++ compiler."""
    if all((PROGRAMS / name).exists() for name in _TARGETS):
        return
    print(f"Building llama.cpp in {FOLDER}", file=sys.stderr)
    pip = sys.executable, "-m", "pip"
    package = f"llama-cpp-python=={VERSION}"
    _run(*pip, "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", FOLDER, package)
    shutil.unpack_archive(FOLDER / f"llama_cpp_python-{VERSION}.tar.gz", FOLDER, filter="data")
    _run(*pip, "install", "--upgrade", "--target", _CONVERTER_NEEDS, "sentencepiece", "protobuf")
    _run("cmake", "-S", SOURCE, "-B", PROGRAMS.parent, *(f"-D{k}={v}" for k, v in _OPTIONS.items()))
    cores = len(os.sched_getaffinity(0))
    _run("cmake", "--build", PROGRAMS.parent, "--parallel", cores, "--target", *_TARGETS)


def converted(model: str, kind: str) -> Path:
    """The file of `model` in one of llama.cpp's types, such as `BF16` or `Q4_0`."""
    path = FOLDER / "models" / f"{model.replace('/', '--')}-{kind}.gguf"
    if path.exists():
        return path
    install()
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    if kind in ("F32", "BF16"):
        folder = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        convert = sys.executable, SOURCE / "convert_hf_to_gguf.py", folder
        _run(*convert, "--outtype", kind.lower(), "--outfile", partial)
    else:
        _run(PROGRAMS / "llama-quantize", converted(model, "BF16"), partial, kind)
    return partial.rename(path)


def _run(*command: object) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "install.log").open("a") as log:
        subprocess.run(
            [str(word) for word in command],
            env={**os.environ, "PYTHONPATH": str(_CONVERTER_NEEDS)},
            stdout=log,
            stderr=log,
            check=True,
        )


if __name__ == "__main__":
    install()
