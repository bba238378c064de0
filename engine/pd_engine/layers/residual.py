"""The residual stream: the hidden states that every block reads and adds to."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pd_engine.layers.norm import RMSNorm

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.kernels.interface import Kernels


class Residual:
    """Updates `hidden` in place. An addition waits for the next read, so a norm can fuse with it."""

    def __init__(self, kernels: Kernels, hidden: Tensor) -> None:
        self._kernels, self._hidden = kernels, hidden
        self._pending: Tensor | None = None

    def add(self, x: Tensor) -> None:
        self.flush()
        self._pending = x

    def normalized(self, norm: RMSNorm) -> Tensor:
        pending, self._pending = self._pending, None
        if pending is None:
            return norm(self._kernels, self._hidden)
        return norm.after_adding(self._kernels, pending, self._hidden)

    def value(self) -> Tensor:
        """The hidden states themselves, which later additions overwrite."""
        self.flush()
        return self._hidden

    def flush(self) -> None:
        if self._pending is not None:
            self._kernels.add(self._pending, self._hidden)
            self._pending = None
