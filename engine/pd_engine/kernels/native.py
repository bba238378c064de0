"""The CPU kernels in `csrc/`."""

import copy
import functools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from pd_engine.kernels import _native, native_experts
from pd_engine.kernels.attention_options import PLAIN, UNSCALED, AttentionOptions, CacheScales
from pd_engine.kernels.expert_options import Gating, Routing
from pd_engine.kernels.huge_pages import HugePages
from pd_engine.kernels.interface import Batch, Choices, Expert, KVShape, Layers, Replay
from pd_engine.kernels.native_calls import (
    BatchFields,
    Call,
    HeadPanels,
    Operation,
    Panels,
    addresses,
    batch_fields,
    cache_fields,
    dense,
    head_strides,
    token_stride,
)
from pd_engine.kernels.native_experts import ExpertPanels
from pd_engine.kernels.native_quantized import pack_quantized
from pd_engine.kernels.native_replay import Recording
from pd_engine.kernels.portable_sampling import TorchSampling
from pd_engine.kernels.quantized import Quantized, Weight

DTYPES = (torch.bfloat16, torch.float32)

_ONLY_ADDRESSES = bytes(8)
"""The buffers of a single call: buffer 0, which starts at address 0."""


def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""
    return list(_native.instruction_sets())


class NativeKernels(TorchSampling):
    """All instances share one pool of threads, which only grows."""

    def __init__(self, instructions: str, dtype: torch.dtype, threads: int) -> None:
        builds = _native.instruction_sets().get(instructions)
        if builds is None or dtype not in DTYPES:
            raise ValueError(f"there are no native kernels for {dtype} with {instructions} here")
        self.name = f"native-{instructions}"
        self.threads = _native.grow_pool(threads)
        self._variant, self._panel_rows = builds[DTYPES.index(dtype)], builds[2]
        self._dtype = dtype
        self._per_word = 4 // dtype.itemsize
        self._layout = f"{self.name} {dtype}"
        self._weight_memory = HugePages()
        self._checked: tuple[Batch, BatchFields] | None = None
        self._recording: Recording | None = None

    def pack(self, weight: Weight) -> Panels:
        if isinstance(weight, Quantized):
            return self._pack_quantized(weight)
        return self._pack(weight, None)

    def pack_gated(self, gate: Weight, up: Weight) -> Panels:
        if isinstance(gate, Quantized) and isinstance(up, Quantized):
            return self._pack_quantized(gate, up)
        assert isinstance(gate, Tensor) and isinstance(up, Tensor)
        return self._pack(gate, dense(up, self._dtype, gate.shape))

    def linear(self, x: Tensor, weight: Panels, bias: Tensor | None = None) -> Tensor:
        if bias is not None:
            bias = dense(bias, self._dtype, (weight.outputs,))
        return self._multiply(x, weight, bias)

    def gated_linear(self, x: Tensor, weight: Panels, gelu: bool = False) -> Tensor:
        return self._multiply(x, weight, None, gelu)

    def pack_vocabulary(self, weight: Weight) -> Panels:
        if isinstance(weight, Quantized):
            # With 8 bits, this one layer would make a fifth of an Int8 model's whole error.
            return self._pack_quantized(weight, activation_bits=16)
        return self.pack(weight)

    def look_up(self, tokens: Tensor, vocabulary: Panels, dtype: torch.dtype) -> Tensor:
        self._require_own(vocabulary.layout)
        count, sizes = len(tokens), (vocabulary.outputs, vocabulary.inputs, vocabulary.quantized)
        out = self._empty((count, vocabulary.inputs), self._dtype)
        activations = dense(tokens, torch.int32, (count,)), out
        self._run(Call(Operation.LOOK_UP, count, activations, (vocabulary.data,), sizes))
        return out

    def logits(self, x: Tensor, vocabulary: Panels) -> Tensor:
        return self._multiply(x, vocabulary, None, float_out=True)

    def add(self, x: Tensor, residual: Tensor) -> None:
        x, total = dense(x, self._dtype, x.shape), dense(residual, self._dtype, x.shape)
        width = x.shape[-1]
        self._run(Call(Operation.ADD, x.numel() // width, (x, total), (), (width,)))
        if total is not residual:
            residual.copy_(total)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        total = dense(residual, self._dtype, x.shape)
        out = self._norm(x, total, weight, eps)
        if total is not residual:
            residual.copy_(total)
        return out

    def rms_norm_heads(self, heads: Tensor, weight: Tensor, eps: float) -> None:
        tokens, count, size = shape = heads.shape
        weight, is_float = self._norm_weight(weight, size)
        sizes = count, size, token_stride(heads, self._dtype, shape), is_float
        self._run(Call(Operation.NORM, tokens, (heads, heads, None), (weight,), sizes, (eps,)))

    def pack_heads(self, weight: Tensor) -> HeadPanels:
        heads, outputs, _ = weight.shape
        padded = F.pad(weight, (0, 0, 0, -outputs % self._panel_rows))
        return HeadPanels(self.pack(padded.flatten(0, 1)), heads, outputs)

    def linear_heads(self, heads: Tensor, weight: HeadPanels) -> Tensor:
        panels, count, outputs = weight
        self._require_own(panels.layout)
        tokens, _, size = shape = heads.shape[0], count, heads.shape[2]
        sizes = count, size, token_stride(heads, self._dtype, shape), outputs, panels.inputs
        out = self._empty((tokens, count, outputs + size - panels.inputs), self._dtype)
        self._run(Call(Operation.LINEAR_HEADS, tokens, (heads, out), (panels.data,), sizes))
        return out

    def rotate(
        self, heads: Tensor, rope: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        tokens, count, size = heads.shape
        sizes = count, size, *head_strides(heads, self._dtype), rope.shape[0], interleaved
        positions = dense(positions, torch.int32, (tokens,))
        rope = dense(rope, torch.float32, (rope.shape[0], size))
        self._run(Call(Operation.ROTATE, tokens, (heads, positions), (rope,), sizes))

    def store(
        self,
        keys: Tensor,
        values: Tensor | None,
        cache: Tensor,
        slots: Tensor,
        scales: CacheScales = UNSCALED,
    ) -> None:
        fields, tokens = cache_fields(cache, self._dtype), keys.shape[0]
        parts = [keys] if values is None else [keys, values]
        if len(parts) != cache.shape[2]:
            raise ValueError(f"the cache has {cache.shape[2]} parts, and was given {len(parts)}")
        shape = tokens, cache.shape[1], cache.shape[4]
        strides = tuple(token_stride(part, self._dtype, shape) for part in parts)
        activations = keys, values, dense(slots, torch.int32, (tokens,))
        self._run(Call(Operation.STORE, tokens, activations, (), strides, scales, fields))

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        options: AttentionOptions = PLAIN,
    ) -> Tensor:
        # Every layer of a step passes the same batch.
        checked = self._checked
        if checked is None or checked[0] is not batch:
            checked = self._checked = batch, batch_fields(batch)
        fields = cache_fields(cache, self._dtype), checked[1]
        tokens, heads, size = shape = batch.positions.shape[0], queries.shape[1], cache.shape[4]
        sinks, query_scales, positions = options.sinks, options.query_scales, 0
        if sinks is not None:
            sinks = dense(sinks, torch.float32, (heads,))
        if query_scales is not None:
            positions = query_scales.shape[0]
            query_scales = dense(query_scales, torch.float32, (positions,))
        value_size, window = options.value_size or size, options.window or (0, False)
        sizes = heads, token_stride(queries, self._dtype, shape), value_size, *window, positions
        key_scale, value_scale = options.cache_scales
        scalars = scale * key_scale, options.soft_cap or 0, value_scale
        out, weights = self._empty((tokens, heads * value_size), self._dtype), (sinks, query_scales)
        self._run(Call(Operation.ATTEND, tokens, (queries, out), weights, sizes, scalars, *fields))
        return out

    def router_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        call, logits = native_experts.router_call(x, weight, bias, self._dtype, self._empty)
        self._run(call)
        return logits

    def route(self, logits: Tensor, routing: Routing, selection_bias: Tensor | None) -> Choices:
        call, choices = native_experts.route_call(logits, routing, selection_bias, self._empty)
        self._run(call)
        return choices

    def pack_experts(self, experts: Iterable[Expert], held: range, gating: Gating) -> ExpertPanels:
        packed = [expert.packed(self.pack) for expert in experts]
        return native_experts.expert_panels(packed, held, gating, self._dtype)

    def experts(self, x: Tensor, choices: Choices, weights: ExpertPanels) -> Tensor:
        self._require_own(weights.layout)
        call, out = native_experts.experts_call(x, choices, weights, self._dtype, self._empty)
        self._run(call)
        return out

    def record(self, layers: Layers, hidden_size: int, kv_shape: KVShape) -> Replay | None:
        recorder = copy.copy(self)
        recorder._recording = Recording(self._variant, self._dtype, hidden_size, kv_shape)
        return recorder._recording.replay_of(functools.partial(layers, recorder))

    def _require_own(self, layout: str) -> None:
        if layout != self._layout:
            raise ValueError(f"a weight packed for {layout} was given to {self._layout}")

    def _run(self, call: Call) -> None:
        if self._recording:
            self._recording.append(call)
        else:
            encoded = call.encoded([], addresses(call.activations))
            _native.run(
                self._variant, encoded, call.tokens, _ONLY_ADDRESSES, call.cache, 0, call.batch
            )

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._recording:
            return self._recording.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype)

    def _pack(self, weight: Tensor, up: Tensor | None) -> Panels:
        outputs, inputs = weight.shape
        rows = outputs if up is None else 2 * outputs
        shape = rows + -rows % self._panel_rows, inputs + inputs % self._per_word
        data = self._weight_memory.empty(*shape, self._dtype)
        _native.pack(
            self._variant, dense(weight, self._dtype, weight.shape), up, data, outputs, inputs
        )
        return Panels(data, outputs, inputs, up is not None, self._layout)

    def _pack_quantized(self, *weights: Quantized, activation_bits: int = 8) -> Panels:
        bits = 0 if self._dtype is torch.float32 else activation_bits
        data = pack_quantized(weights, self._panel_rows, self._weight_memory, bits)
        return Panels(data, *weights[0].shape, len(weights) == 2, self._layout, quantized=True)

    def _multiply(
        self,
        x: Tensor,
        weight: Panels,
        bias: Tensor | None,
        gelu: bool = False,
        float_out: bool = False,
    ) -> Tensor:
        self._require_own(weight.layout)
        tokens, outputs, inputs = x.shape[0], weight.outputs, weight.inputs
        x = dense(x, self._dtype, (tokens, inputs))
        if inputs % self._per_word:
            x, inputs = F.pad(x, (0, 1)), inputs + 1
        out = self._empty((tokens, outputs), torch.float32 if float_out else self._dtype)
        activations = x, out, self._empty((tokens, inputs), torch.float32)
        sizes = outputs, inputs, weight.gated, gelu, weight.quantized, float_out
        self._run(Call(Operation.LINEAR, tokens, activations, (weight.data, bias), sizes))
        return out

    def _norm_weight(self, weight: Tensor, width: int) -> tuple[Tensor, bool]:
        is_float = weight.dtype is torch.float32
        return dense(weight, torch.float32 if is_float else self._dtype, (width,)), is_float

    def _norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        shape, width = x.shape, x.shape[-1]
        x, (weight, is_float) = dense(x, self._dtype, shape), self._norm_weight(weight, width)
        out, rows = self._empty(shape, self._dtype), x.numel() // width
        sizes = 1, width, width, is_float
        self._run(Call(Operation.NORM, rows, (x, out, residual), (weight,), sizes, (eps,)))
        return out
