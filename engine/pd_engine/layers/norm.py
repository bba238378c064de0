"""RMS norms: of the hidden states, and of queries or keys. Every rank holds a norm's whole weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pd_engine.layers.config import LayerConfig
from pd_engine.layers.layer import Layer, StepContext
from pd_engine.layers.partition import Heads
from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.kernels.interface import Kernels
    from pd_engine.layers.loader import Loader


class _Norm(Layer):
    def __init__(self, name: str, size: int, config: LayerConfig) -> None:
        self.slices = [TensorSlice.whole(f"{name}.weight", size)]
        self._eps, self._offset = config.norm_eps, config.norm_offset

    def load(self, loader: Loader) -> None:
        self._weight = loader.read(*self.slices)
        if self._offset:  # In 16 bits the sum would lose most of a small weight.
            self._weight = self._weight.float() + self._offset


class RMSNorm(_Norm):
    def __init__(self, name: str, config: LayerConfig) -> None:
        super().__init__(name, config.hidden_size, config)

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self._weight, self._eps)

    def after_adding(self, kernels: Kernels, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to `residual` in place, and returns the norm of the sum."""
        return kernels.add_rms_norm(x, residual, self._weight, self._eps)


class PerHeadNorm(_Norm):
    """Normalizes queries or keys in place, each head by itself."""

    def __init__(self, name: str, config: LayerConfig, heads: Heads) -> None:
        super().__init__(name, config.head_size, config)

    def __call__(self, step: StepContext, x: Tensor) -> None:
        step.kernels.rms_norm_heads(x, self._weight, self._eps)


class WeightlessNorm(Layer):
    """As `PerHeadNorm`, with no weight."""

    def __init__(self, config: LayerConfig) -> None:
        self._size, self._eps = config.head_size, config.norm_eps

    def load(self, loader: Loader) -> None:
        import torch

        self._ones = torch.ones(self._size, dtype=loader.dtype, device=loader.device)

    def __call__(self, step: StepContext, x: Tensor) -> None:
        step.kernels.rms_norm_heads(x, self._ones, self._eps)


class AllHeadsNorm(_Norm):
    """Normalizes queries or keys in place, all of a token's heads as one vector.

    Where the tensor ranks divide the heads, this costs one more all-reduce.
    """

    def __init__(self, name: str, config: LayerConfig, heads: Heads) -> None:
        super().__init__(name, heads.total * config.head_size, config)
        self._heads = heads

    def __call__(self, step: StepContext, x: Tensor) -> None:
        heads, (tokens, count, size) = self._heads, x.shape
        if count == heads.total:
            step.kernels.rms_norm_heads(x.view(tokens, 1, count * size), self._weight, self._eps)
            return
        # Each head comes from one rank and is zero on the others, so the sum gathers them exactly.
        held = slice(heads.held.start * size, heads.held.stop * size)
        whole = x.new_zeros(tokens, heads.total * size)
        if not heads.replica:
            whole[:, held] = x.flatten(1)
        normalized = step.kernels.rms_norm(step.all_reduce(whole), self._weight, self._eps)
        x.copy_(normalized[:, held].view_as(x))
