"""Reads slices of a safetensors checkpoint.

Each tensor is mapped anew for a read and unmapped after it. So only the pages of a slice are read,
and none of them stays in the rank's memory. A file that changes meanwhile fails the load, since the
rank would hold other weights than its fingerprint says.
"""

import contextlib
import json
import mmap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pd_engine.checkpoint.options import load_failed

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_DTYPES = _FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
}
_CONVERTIBLE = (*_FLOATS.values(), torch.float8_e8m0fnu)
"""These mean the same in any dtype of floats. Codes mean nothing without their scales."""


class TensorSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def dtype_of(self, name: str) -> torch.dtype | None:
        """As it is stored, if the tensor is there and can be read."""

    def read(
        self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor
    ) -> None:
        """Copies `tensor[index]` to `out`, and converts one dtype of floats to another.

        `shape` is what the whole tensor must have, apart from dimensions of 1.
        """


class Entry(NamedTuple):
    """What a file's header says of one tensor."""

    path: Path
    dtype: str
    shape: list[int]
    start: int
    size: int


class Checkpoint:
    def __init__(
        self, paths: Sequence[Path], on_read: Callable[[str], None] = lambda _: None
    ) -> None:
        """Reads each header once, because that of a model with experts can list 100,000 tensors."""
        self.files, self._on_read = paths, on_read
        self.entries: dict[str, Entry] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        for path in paths:
            # `safe_open` checks that the header is sound and fits the file.
            with self.unchanged(path), safe_open(path, framework="pt"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                data_start = file.tell()
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                place = data_start + start, end - start
                self.entries[name] = Entry(path, entry["dtype"], entry["shape"], *place)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.entries))

    def dtype_of(self, name: str) -> torch.dtype | None:
        return _DTYPES.get(self.entries[name].dtype) if name in self else None

    def read(
        self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor
    ) -> None:
        if name not in self:
            raise load_failed(f"the checkpoint has no tensor {name}, which config.json calls for")
        entry, dtype = self.entries[name], self.dtype_of(name)
        floats = out.dtype in _CONVERTIBLE
        if dtype is None or not (dtype in _CONVERTIBLE if floats else dtype == out.dtype):
            wanted = "unquantized floats" if floats else str(out.dtype).removeprefix("torch.")
            raise load_failed(f"{name} is {entry.dtype}; config.json calls for {wanted}")
        # Writers differ in whether a scale is `[]` or `[1]`, `[rows]` or `[rows, 1]`.
        if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
            raise load_failed(
                f"{name} has the shape {entry.shape}; config.json calls for {list(shape)}"
            )
        with self.unchanged(entry.path):
            out.copy_(_mapped(entry, dtype).view(shape)[index])
        self._on_read(name)

    def is_zero(self, name: str) -> bool:
        entry = self.entries[name]
        with self.unchanged(entry.path):
            return entry.size == 0 or not _mapped(entry, torch.uint8).any()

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


def _mapped(entry: Entry, dtype: torch.dtype) -> Tensor:
    """The mapping ends with the tensor."""
    before = entry.start % mmap.ALLOCATIONGRANULARITY
    with entry.path.open("rb") as file:
        memory = mmap.mmap(
            file.fileno(), before + entry.size, access=mmap.ACCESS_COPY, offset=entry.start - before
        )
    return torch.frombuffer(memory, dtype=dtype, offset=before)
