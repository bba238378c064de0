"""The CPU kernels in `csrc/`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pd_engine.kernels import _native
from pd_engine.kernels.huge_pages import HugePages
from pd_engine.kernels.interface import Batch, Layer
from pd_engine.kernels.native_arguments import (
    BatchFields,
    Panels,
    attention_job,
    batch_fields,
    dense,
)
from pd_engine.kernels.native_layers import NativeLayers

DTYPES = (torch.bfloat16, torch.float32)


def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""
    return [name for name in ("avx512", "avx2") if _native.variant(name, True)]


class NativeKernels:
    """All instances share one pool of threads, which only grows."""

    def __init__(self, instructions: str, dtype: torch.dtype, threads: int) -> None:
        variant = _native.variant(instructions, dtype == torch.bfloat16)
        if variant is None or dtype not in DTYPES:
            raise ValueError(f"there are no native kernels for {dtype} with {instructions} here")
        self.name = f"native-{instructions}"
        self.threads = _native.grow_pool(threads)
        self._variant, self._panel_rows = variant
        self._dtype = dtype
        self._per_word = 4 // dtype.itemsize
        self._layout = f"{self.name} {dtype}"
        self._weight_memory = HugePages()
        self._checked: tuple[Batch, BatchFields] | None = None

    def pack(self, weight: Tensor) -> Panels:
        return self._pack(weight, None)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Panels:
        return self._pack(gate, dense(up, self._dtype, gate.shape))

    def linear(self, x: Tensor, weight: Panels, bias: Tensor | None = None) -> Tensor:
        if bias is not None:
            bias = dense(bias, self._dtype, (weight.outputs,))
        return self._multiply(x, weight, bias)

    def gated_linear(self, x: Tensor, weight: Panels) -> Tensor:
        return self._multiply(x, weight, None)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        total = dense(residual, self._dtype, x.shape)
        out = self._norm(x, total, weight, eps)
        if total is not residual:
            residual.copy_(total)
        return out

    def attention(self, qkv: Tensor, rope: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        # Every layer of a step passes the same batch.
        checked = self._checked
        if checked is None or checked[0] is not batch:
            checked = self._checked = batch, batch_fields(batch)
        job = attention_job(self._dtype, qkv, rope, cache, checked[1])
        _native.attention(self._variant, job)
        return job.out

    def fuse(self, layers: Sequence[Layer], eps: float) -> NativeLayers | None:
        if any(weight.inputs % self._per_word for weight in (layers[0].qkv, layers[0].down)):
            return None  # rows that end in half a word must be padded for each product
        return NativeLayers(self._variant, self._layout, self._dtype, layers, eps)

    def _pack(self, weight: Tensor, up: Tensor | None) -> Panels:
        outputs, inputs = weight.shape
        rows = outputs if up is None else 2 * outputs
        shape = rows + -rows % self._panel_rows, inputs + inputs % self._per_word
        data = self._weight_memory.empty(*shape, self._dtype)
        _native.pack(
            self._variant, dense(weight, self._dtype, weight.shape), up, data, outputs, inputs
        )
        return Panels(data, outputs, inputs, up is not None, self._layout)

    def _multiply(self, x: Tensor, weight: Panels, bias: Tensor | None) -> Tensor:
        if weight.layout != self._layout:
            raise ValueError(f"a weight packed for {weight.layout} was given to {self._layout}")
        tokens, outputs, inputs = x.shape[0], weight.outputs, weight.inputs
        x = dense(x, self._dtype, (tokens, inputs))
        if inputs % self._per_word:
            x, inputs = F.pad(x, (0, 1)), inputs + 1
        out = torch.empty(tokens, outputs, dtype=self._dtype)
        scratch = torch.empty(tokens, inputs, dtype=torch.float32)
        _native.linear(
            self._variant, x, weight.data, bias, out, scratch, tokens, outputs, inputs, weight.gated
        )
        return out

    def _norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        shape = x.shape
        x, weight = dense(x, self._dtype, shape), dense(weight, self._dtype, (shape[-1],))
        out = torch.empty_like(x)
        _native.norm(
            self._variant, x, residual, weight, out, x.numel() // shape[-1], shape[-1], eps
        )
        return out
