"""Made-up weights of any shape, for checks and benchmarks that need a model but no download."""

import zlib

import torch
from torch import Tensor

_POOL = 65_521
"""Tensors repeat this many random numbers, so that filling one is a copy. It is prime, so a matrix's
rows all differ."""


class SeededTensors:
    """A `TensorSource` that has every tensor. Matrices keep activations near 1, as do norms."""

    def __init__(self) -> None:
        self._pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0))

    def __contains__(self, name: str) -> bool:
        return True

    def dtype_of(self, name: str) -> None:
        return None

    def read(
        self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor
    ) -> None:
        # Experts that are stacked in one tensor must differ, or no check could tell them apart.
        identity = f"{name}{index}" if len(shape) > 2 else name
        pool = self._pool.roll(zlib.crc32(identity.encode()) % _POOL)
        near_one = "norm" in name or name.endswith(("k_scale", "v_scale"))
        pool = pool / shape[-1] ** 0.5 if len(shape) > 1 else 0.2 * pool + near_one
        pool, flat = pool.to(out), out.view(-1)
        whole = len(flat) - len(flat) % _POOL
        flat[:whole].view(-1, _POOL).copy_(pool)
        flat[whole:] = pool[: len(flat) - whole]
