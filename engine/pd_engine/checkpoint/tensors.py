"""Reads slices of a safetensors checkpoint, and identifies its weights.

A file is mapped anew for each tensor and unmapped after it. So only the pages of a slice are read,
and none of them stays in the rank's memory. A file that changes meanwhile fails the load, since the
rank would hold other weights than its fingerprint says.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from pd_engine.checkpoint.options import load_failed

_HASHING_THREADS, _PIECE_BYTES, _SAMPLE_BYTES = 8, 2**18, 2**12
_HUB_BLOB = re.compile(r"(.*/)?blobs/(?P<sha256>[0-9a-f]{64})")
_FLOATS = ("BF16", "F16", "F32", "F64")


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(
        self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor
    ) -> None:
        """Copies `tensor[index]` to `out`. `shape` is what the whole tensor must have."""


class Checkpoint:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths: dict[str, Path] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        for path in paths:
            with self._opened(path) as file:
                self._paths |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._paths))

    def read(
        self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor
    ) -> None:
        if name not in self:
            raise load_failed(f"the checkpoint has no tensor {name}, which config.json calls for")
        with self._opened(self._paths[name]) as file:
            stored = file.get_slice(name)
            if stored.get_dtype() not in _FLOATS:
                raise load_failed(
                    f"{name} is {stored.get_dtype()}: quantization is not implemented"
                )
            if tuple(stored.get_shape()) != shape:
                raise load_failed(
                    f"{name} has the shape {stored.get_shape()}; config.json calls for {list(shape)}"
                )
            out.copy_(stored[index])

    def fingerprint(self, assets: Mapping[str, bytes], dtype: str, from_hub: bool) -> str:
        """Covers every byte. The Hub's cache knows each file's hash, so those are only sampled."""
        parts = {name: hashlib.sha256(content).hexdigest() for name, content in assets.items()}
        for path in self._stamps:
            with self._unchanged(path):
                parts |= {path.name: _file_hash(path)} if from_hub else {}
                parts |= _tensor_hashes(path, _SAMPLE_BYTES if from_hub else path.stat().st_size)
        return hashlib.sha256(repr((dtype, sorted(parts.items()))).encode()).hexdigest()[:16]

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        with self._unchanged(path), safe_open(path, framework="pt") as file:
            yield file

    @contextlib.contextmanager
    def _unchanged(self, path: Path) -> Iterator[None]:
        def check() -> None:
            status = path.stat()
            stamp = (status.st_size, status.st_mtime_ns)
            if self._stamps.setdefault(path, stamp) != stamp:
                raise load_failed(f"{path} changed while it was being loaded")

        try:
            check()
            yield
            check()
        except (SafetensorError, OSError) as error:
            raise load_failed(f"{path} is not a readable safetensors file: {error}") from None


def _file_hash(path: Path) -> str:
    """A cache that has symbolic links names the file behind each by its hash."""
    if path.is_symlink() and (blob := _HUB_BLOB.fullmatch(str(path.readlink()))):
        return blob["sha256"]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _tensor_hashes(path: Path, most_bytes: int) -> dict[str, str]:
    """By tensor, so that the split into files does not matter. Plain reads keep memory flat."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)

    def hash_of(entry: dict[str, Any]) -> str:
        start, end = entry["data_offsets"]
        end = min(end, start + most_bytes)
        digest = hashlib.sha256(f"{entry['dtype']} {entry['shape']}".encode())
        with path.open("rb") as file:
            file.seek(data_start + start)
            for offset in range(start, end, _PIECE_BYTES):
                digest.update(file.read(min(_PIECE_BYTES, end - offset)))
        return digest.hexdigest()

    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        return dict(zip(header, threads.map(hash_of, header.values()), strict=True))
