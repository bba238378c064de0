"""The CPU kernels in `csrc/`. C sees only addresses, so every shape and dtype is checked here."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pd_engine.kernels import _native
from pd_engine.kernels.interface import Batch

DTYPES = (torch.bfloat16, torch.float32)

_BatchFields = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int, int, int]


def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""
    return [name for name in ("avx512", "avx2") if _native.variant(name, True)]


@dataclass(frozen=True, slots=True)
class Panels:
    """A weight in the layout of `csrc/panel.h`, which differs between kernels."""

    data: Tensor
    outputs: int
    inputs: int
    gated: bool
    kernels: str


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
        self._checked: tuple[Batch, _BatchFields] | None = None

    def pack(self, weight: Tensor) -> Panels:
        return self._pack(weight, None)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Panels:
        return self._pack(gate, _dense(up, self._dtype, gate.shape))

    def linear(self, x: Tensor, weight: Panels, bias: Tensor | None = None) -> Tensor:
        if bias is not None:
            bias = _dense(bias, self._dtype, (weight.outputs,))
        return self._multiply(x, weight, bias)

    def gated_linear(self, x: Tensor, weight: Panels) -> Tensor:
        return self._multiply(x, weight, None)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        dense = _dense(residual, self._dtype, x.shape)
        out = self._norm(x, dense, weight, eps)
        if dense is not residual:
            residual.copy_(dense)
        return out

    def attention(self, qkv: Tensor, rope: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        # Every layer of a step passes the same batch.
        checked = self._checked
        if checked is None or checked[0] is not batch:
            checked = self._checked = batch, _batch_fields(batch)
        fields = checked[1]

        blocks, kv_heads, pair, block_size, head_size = cache.shape
        block_stride, head_stride, value_offset, token_stride, stride = cache.stride()
        dense = stride == 1 and (token_stride == head_size or block_size == 1)
        if not (dense and pair == 2 and cache.dtype is self._dtype and cache.is_cpu):
            raise ValueError(f"the cache must be {self._dtype} on the CPU, with dense blocks")
        tokens, all_heads, positions = fields[5], qkv.shape[1] // head_size, rope.shape[0]
        heads = all_heads - 2 * kv_heads
        out = torch.empty(tokens, heads * head_size, dtype=self._dtype)
        _native.attention(
            self._variant,
            _dense(qkv, self._dtype, (tokens, all_heads * head_size)),
            _dense(rope, torch.float32, (positions, head_size)),
            out,
            heads,
            positions,
            (
                cache,
                blocks,
                kv_heads,
                block_size,
                head_size,
                block_stride,
                head_stride,
                value_offset,
            ),
            fields,
        )
        return out

    def _pack(self, weight: Tensor, up: Tensor | None) -> Panels:
        outputs, inputs = weight.shape
        rows = outputs if up is None else 2 * outputs
        shape = rows + -rows % self._panel_rows, inputs + inputs % self._per_word
        data = torch.empty(shape, dtype=self._dtype)
        _native.pack(
            self._variant, _dense(weight, self._dtype, weight.shape), up, data, outputs, inputs
        )
        return Panels(data, outputs, inputs, up is not None, self._layout)

    def _multiply(self, x: Tensor, weight: Panels, bias: Tensor | None) -> Tensor:
        if weight.kernels != self._layout:
            raise ValueError(f"a weight packed for {weight.kernels} was given to {self._layout}")
        tokens, outputs, inputs = x.shape[0], weight.outputs, weight.inputs
        x = _dense(x, self._dtype, (tokens, inputs))
        if inputs % self._per_word:
            x, inputs = F.pad(x, (0, 1)), inputs + 1
        out = torch.empty(tokens, outputs, dtype=self._dtype)
        _native.linear(
            self._variant, x, weight.data, bias, out, tokens, outputs, inputs, weight.gated
        )
        return out

    def _norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        shape = x.shape
        x, weight = _dense(x, self._dtype, shape), _dense(weight, self._dtype, (shape[-1],))
        out = torch.empty_like(x)
        _native.norm(
            self._variant, x, residual, weight, out, x.numel() // shape[-1], shape[-1], eps
        )
        return out


def _dense(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_cpu:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"expected {dtype} {list(shape)} on the CPU, not {found}")
    return tensor.contiguous()


def _batch_fields(batch: Batch) -> _BatchFields:
    tokens, (sequences, width) = len(batch.positions), batch.block_tables.shape
    tensors = batch.positions, batch.slots, batch.query_starts, batch.lengths, batch.block_tables
    shapes = (tokens,), (tokens,), (sequences + 1,), (sequences,), (sequences, width)
    for tensor, shape in zip(tensors, shapes, strict=True):
        # A copy would go stale when the caller refills its buffers.
        if _dense(tensor, torch.int32, shape) is not tensor:
            raise ValueError("a batch's tensors must be contiguous")
    return *tensors, tokens, sequences, width
