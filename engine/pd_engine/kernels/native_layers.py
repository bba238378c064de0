"""All of a stage's layers as one native call: `csrc/layers.h`, and the table that it reads.

Between two kernels Python would take a few microseconds, with its caches cold from the weights that
have just streamed through them, and the other threads idle.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pd_engine.kernels import _native
from pd_engine.kernels.interface import Batch, Layer
from pd_engine.kernels.native_arguments import Panels, attention_job, batch_fields, in_place


class NativeLayers:
    def __init__(
        self, variant: object, layout: str, dtype: torch.dtype, layers: Sequence[Layer], eps: float
    ) -> None:
        self._variant, self._layout, self._dtype, self._eps = variant, layout, dtype, eps
        self._layers = tuple(layers)  # the table holds only their addresses
        first = layers[0]
        self._width, self._inner_width = first.qkv.inputs, first.down.inputs
        self._qkv_width, self._heads_width = first.qkv.outputs, first.output.inputs
        self._head_size = len(first.qk_norms[0]) if first.qk_norms else 0
        self._table = torch.tensor([self._addresses(layer) for layer in layers], dtype=torch.int64)

    def __call__(self, residual: Tensor, rope: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        tokens, count, dtype = len(residual), len(self._layers), self._dtype
        qkv = torch.empty(tokens, self._qkv_width, dtype=dtype)
        attention = attention_job(dtype, qkv, rope, cache.select(2, 0), batch_fields(batch))
        fits = attention.out.shape[1] == self._heads_width and cache.shape[2] == count
        if not fits or self._head_size not in (0, cache.shape[-1]):
            raise ValueError(f"a cache of {list(cache.shape)} does not fit these {count} layers")
        x = torch.empty(tokens, self._width, dtype=dtype)
        widest = max(self._width, self._inner_width, self._heads_width)
        _native.layers(
            self._variant,
            self._table,
            count,
            self._width,
            self._inner_width,
            cache.stride(2),
            self._eps,
            in_place(residual, dtype, x.shape),
            x,
            torch.empty(tokens, self._inner_width, dtype=dtype),
            torch.empty(tokens, widest, dtype=torch.float32),
            attention,
        )
        return x

    def _addresses(self, layer: Layer) -> list[int]:
        """In the order of `struct layer`."""
        query_norm, key_norm = layer.qk_norms or (None, None)
        return [
            self._vector(layer.attention_norm, self._width),
            self._matrix(layer.qkv, self._qkv_width, self._width),
            self._vector(layer.qkv_bias, self._qkv_width),
            self._vector(query_norm, self._head_size),
            self._vector(key_norm, self._head_size),
            self._matrix(layer.output, self._width, self._heads_width),
            self._vector(layer.output_bias, self._width),
            self._vector(layer.mlp_norm, self._width),
            self._matrix(layer.gate_up, self._inner_width, self._width, gated=True),
            self._matrix(layer.down, self._width, self._inner_width),
        ]

    def _vector(self, vector: Tensor | None, size: int) -> int:
        return 0 if vector is None else in_place(vector, self._dtype, (size,)).data_ptr()

    def _matrix(self, weight: Panels, outputs: int, inputs: int, gated: bool = False) -> int:
        found = weight.layout, weight.outputs, weight.inputs, weight.gated
        if found != (expected := (self._layout, outputs, inputs, gated)):
            raise ValueError(f"expected a weight packed as {expected}, not {found}")
        return weight.data.data_ptr()
