"""Reads slices of a safetensors checkpoint.

A file is mapped anew for each tensor and unmapped after it. So only the pages of a slice are read,
and none of them stays in the rank's memory. A file that changes meanwhile fails the load, since the
rank would hold other weights than its fingerprint says.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from pd_engine.checkpoint.options import load_failed

_FLOATS = ("BF16", "F16", "F32", "F64")


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(
        self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor
    ) -> None:
        """Copies `tensor[index]` to `out`. `shape` is what the whole tensor must have."""


class Checkpoint:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.files = paths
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

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        with self.unchanged(path), safe_open(path, framework="pt") as file:
            yield file

    @contextlib.contextmanager
    def unchanged(self, path: Path) -> Iterator[None]:
        """Surrounds every read of one of the files."""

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
