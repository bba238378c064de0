"""Reads slices of a safetensors checkpoint, and identifies its weights.

A file is mapped anew for each tensor and unmapped after it. So only the pages of a slice are read,
and none of them stays in the rank's memory.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pd_engine.model.options import load_failed

_SAMPLES, _SAMPLE_ITEMS = 8, 128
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
        for path in paths:
            with _opened(path) as file:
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
        with _opened(self._paths[name]) as file:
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

    def fingerprint(self, assets: Mapping[str, bytes], dtype: str) -> str:
        """Covers fixed samples of every tensor, however the tensors are spread over files."""
        digest = hashlib.sha256(dtype.encode())
        for name, content in sorted(assets.items()):
            digest.update(name.encode() + hashlib.sha256(content).digest())
        for name in self:
            with _opened(self._paths[name]) as file:
                digest.update(name.encode() + _sample(file.get_tensor(name)))
        return digest.hexdigest()[:16]


def _sample(tensor: Tensor) -> bytes:
    items = tensor.flatten()
    last = max(len(items) - _SAMPLE_ITEMS, 0)
    starts = sorted({last * i // (_SAMPLES - 1) for i in range(_SAMPLES)})
    sample = torch.cat([items[start : start + _SAMPLE_ITEMS] for start in starts])
    header = f"{tensor.dtype} {list(tensor.shape)}"
    return header.encode() + sample.view(torch.uint8).numpy().tobytes()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise load_failed(f"{path} is not a readable safetensors file: {error}") from None
