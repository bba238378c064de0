"""Holds tuned kernels to torch, one call at a time, so that a fault names its operation."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pd_engine.kernels import portable_experts
from pd_engine.kernels.attention_options import PLAIN, UNSCALED, AttentionOptions, CacheScales
from pd_engine.kernels.expert_options import Gating, Routing
from pd_engine.kernels.interface import (
    FP8,
    Batch,
    Choices,
    Expert,
    KernelError,
    Kernels,
    KVShape,
    Layers,
    Packed,
)
from pd_engine.kernels.portable import TorchKernels
from pd_engine.kernels.portable_experts import ExpertList
from pd_engine.kernels.quantized import ACTIVATION_BLOCK, Quantized, Weight

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2.5e-2, FP8: 0}
"""As a share of the largest number in a token's result. Rounding alone stays well below it."""
_COMPARED_OUTPUTS = 2048
"""Of a larger weight, only this many rows are compared: evenly spread ones, and the last."""
_SHORT_WINDOW = 37
"""A model's window is longer than the contexts of a quick check, so this one is compared too."""
_TORCH = TorchKernels()


def disagreement(actual: Tensor, expected: Tensor) -> str | None:
    """Says how two results differ by more than rounding, if they do. The first dimension is tokens."""
    if actual.shape != expected.shape:
        return f"its result has the shape {list(actual.shape)}, not {list(expected.shape)}"
    ours, theirs = (x.float().reshape(len(x), -1) for x in (actual, expected))
    bound = TOLERANCE[actual.dtype] * theirs.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    right = ((ours - theirs).abs() <= bound) | _same(ours, theirs)
    if right.all():
        return None
    token, feature = divmod(int(right.flatten().byte().argmin()), right.shape[1])
    return (
        f"{int((~right).sum())} of {right.numel()} numbers differ, and the first is "
        f"{float(ours[token, feature]):.4g} in place of {float(theirs[token, feature]):.4g}"
    )


class _ComparedWeight(NamedTuple):
    packed: Packed
    rows: Tensor
    exact: Tensor
    """Those rows in float32."""
    has_integers: bool


class _ComparedExperts(NamedTuple):
    packed: Packed
    given: ExpertList
    """As they came, since all of a layer's experts in float32 might not fit in memory."""


class ComparedKernels:
    """Runs each operation on `tuned`, and in float32 on torch. Raises `KernelError` if they differ."""

    def __init__(self, tuned: Kernels) -> None:
        self.name = tuned.name
        self._tuned = tuned

    def pack(self, weight: Weight) -> _ComparedWeight:
        rows = _compared_rows(weight)
        return _ComparedWeight(
            self._tuned.pack(weight), rows, weight[rows].float(), _has_integers(weight)
        )

    def pack_gated(self, gate: Weight, up: Weight) -> _ComparedWeight:
        rows = _compared_rows(gate)
        exact = torch.cat([gate[rows].float(), up[rows].float()])
        return _ComparedWeight(self._tuned.pack_gated(gate, up), rows, exact, _has_integers(gate))

    def linear(self, x: Tensor, weight: _ComparedWeight, bias: Tensor | None = None) -> Tensor:
        x = _in_8_bits(x) if weight.has_integers else x
        exact_bias = None if bias is None else bias[weight.rows].float()
        expected = _TORCH.linear(x.float(), weight.exact, exact_bias)
        out = self._tuned.linear(x, weight.packed, bias)
        self._compare("linear", x, out[:, weight.rows], expected)
        return out

    def gated_linear(self, x: Tensor, weight: _ComparedWeight, gelu: bool = False) -> Tensor:
        x = _in_8_bits(x) if weight.has_integers else x
        expected = _TORCH.gated_linear(x.float(), weight.exact, gelu)
        out = self._tuned.gated_linear(x, weight.packed, gelu)
        self._compare("gated_linear", x, out[:, weight.rows], expected)
        return out

    def pack_vocabulary(self, weight: Weight) -> _ComparedWeight:
        rows = _compared_rows(weight)
        return _ComparedWeight(
            self._tuned.pack_vocabulary(weight), rows, weight[rows].float(), _has_integers(weight)
        )

    def look_up(self, tokens: Tensor, vocabulary: _ComparedWeight, dtype: torch.dtype) -> Tensor:
        """It compares the rows that it has, whichever are asked for."""
        rows = self._tuned.look_up(vocabulary.rows.int(), vocabulary.packed, dtype)
        self._compare("look_up", tokens, rows, vocabulary.exact)
        return self._tuned.look_up(tokens, vocabulary.packed, dtype)

    def logits(self, x: Tensor, vocabulary: _ComparedWeight) -> Tensor:
        out, expected = self._tuned.logits(x, vocabulary.packed), x.float() @ vocabulary.exact.T
        self._compare("logits", x, out[:, vocabulary.rows].to(x.dtype), expected)
        return out

    def add(self, x: Tensor, residual: Tensor) -> None:
        self._in_place("add", residual, lambda kernels, own: kernels.add(x.to(own.dtype), own))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        expected = _TORCH.rms_norm(x.float(), weight.float(), eps)
        return self._compare("rms_norm", x, self._tuned.rms_norm(x, weight, eps), expected)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        total = residual.to(torch.float32, copy=True)
        expected = _TORCH.add_rms_norm(x.float(), total, weight.float(), eps)
        out = self._tuned.add_rms_norm(x, residual, weight, eps)
        self._compare("add_rms_norm", x, residual, total)
        return self._compare("add_rms_norm", x, out, expected)

    def rms_norm_heads(self, heads: Tensor, weight: Tensor, eps: float) -> None:
        self._in_place(
            "rms_norm_heads",
            heads,
            lambda kernels, own: kernels.rms_norm_heads(own, _at_least(weight, own), eps),
        )

    def pack_heads(self, weight: Tensor) -> tuple[Packed, Tensor]:
        return self._tuned.pack_heads(weight), weight.float()

    def linear_heads(self, heads: Tensor, weight: tuple[Packed, Tensor]) -> Tensor:
        expected = _TORCH.linear_heads(heads.float(), weight[1])
        out = self._tuned.linear_heads(heads, weight[0])
        return self._compare("linear_heads", heads, out, expected)

    def rotate(
        self, heads: Tensor, rope: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        self._in_place(
            "rotate", heads, lambda kernels, own: kernels.rotate(own, rope, positions, interleaved)
        )

    def store(
        self,
        keys: Tensor,
        values: Tensor | None,
        cache: Tensor,
        slots: Tensor,
        scales: CacheScales = UNSCALED,
    ) -> None:
        def run(kernels: Kernels, own: Tensor) -> None:
            own_values = None if values is None else _at_least(values, own)
            kernels.store(_at_least(keys, own), own_values, own, slots, scales)

        self._in_place("store", cache, run)

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        options: AttentionOptions = PLAIN,
    ) -> Tensor:
        def compared(options: AttentionOptions) -> Tensor:
            expected = _TORCH.attend(queries.float(), cache, batch, scale, options)
            out = self._tuned.attend(queries, cache, batch, scale, options)
            return self._compare("attend", queries, out, expected)

        if options.window and options.window.size >= batch.max_length:
            compared(replace(options, window=options.window._replace(size=_SHORT_WINDOW)))
        return compared(options)

    def router_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out, expected = (each.router_logits(x, weight, bias) for each in (self._tuned, _TORCH))
        return self._compare("router_logits", x, out, expected)

    def route(self, logits: Tensor, routing: Routing, selection_bias: Tensor | None) -> Choices:
        out, expected = (k.route(logits, routing, selection_bias) for k in (self._tuned, _TORCH))
        # Two chosen experts whose ranks differ only by rounding may come in either order.
        (ours, our_order), (theirs, their_order) = out.experts.sort(1), expected.experts.sort(1)
        if (wrong := (ours != theirs).any(1)).any():
            fault = f"it chooses {ours[wrong][0].tolist()}, not {theirs[wrong][0].tolist()}"
            raise self._error("route", logits, fault)
        weights = out.weights.gather(1, our_order), expected.weights.gather(1, their_order)
        self._compare("route", logits, *weights)
        return out

    def pack_experts(
        self, experts: Iterable[Expert], held: range, gating: Gating
    ) -> _ComparedExperts:
        given = ExpertList(list(experts), held, gating)
        return _ComparedExperts(self._tuned.pack_experts(*given), given)

    def experts(self, x: Tensor, choices: Choices, weights: _ComparedExperts) -> Tensor:
        def exact(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
            return _TORCH.linear(x, weight.float(), None if bias is None else bias.float())

        if any(_has_integers(expert.gate_up) for expert in weights.given.experts):
            x = _in_8_bits(x)
        expected = portable_experts.mix(x.float(), choices, weights.given, exact)
        out = self._tuned.experts(x, choices, weights.packed)
        return self._compare("experts", x, out, expected)

    def noise(self, keys: NDArray[np.int64], count: int, device: torch.device) -> Tensor:
        out, expected = (kernels.noise(keys, count, device) for kernels in (self._tuned, _TORCH))
        return self._compare("noise", out, out, expected)

    def cutoffs(self, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        out = self._tuned.cutoffs(weights, top_k, top_p)
        expected = _TORCH.cutoffs(weights, top_k, top_p)
        ours, theirs = ((weights >= cutoff[:, None]).sum(1) for cutoff in (out, expected))
        # Sums are rounded, so `top_p` may end one token sooner or later.
        if ((ours - theirs).abs() > (top_p < 1)).any():
            raise self._error(
                "cutoffs", weights, f"it keeps {ours.tolist()}, not {theirs.tolist()}"
            )
        return out

    def record(self, layers: Layers, hidden_size: int, kv_shape: KVShape) -> None:
        """A replay would pass the comparisons by."""

    def _in_place(self, name: str, view: Tensor, run: Callable[[Kernels, Tensor], None]) -> None:
        """The rest of the memory that `view` is part of must stay as it is."""
        memory = view.as_strided([view.untyped_storage().nbytes() // view.itemsize], [1], 0)
        copy = memory.to(FP8 if view.dtype == FP8 else torch.float32, copy=True)
        expected = copy.as_strided(view.shape, view.stride(), view.storage_offset())
        run(_TORCH, expected)
        run(self._tuned, view)
        expected.copy_(self._compare(name, view, view, expected))
        if not _same(memory.float(), copy.float()).all():
            raise self._error(name, view, "it writes outside its output")

    def _compare(self, name: str, given: Tensor, actual: Tensor, expected: Tensor) -> Tensor:
        if fault := disagreement(actual, expected):
            raise self._error(name, given, fault)
        return actual

    def _error(self, name: str, given: Tensor, fault: str) -> KernelError:
        subject = f"{str(given.dtype).removeprefix('torch.')} {list(given.shape)}"
        return KernelError(f"the {self.name} kernel `{name}` is wrong on {subject}: {fault}")


def _compared_rows(weight: Weight) -> Tensor:
    rows = torch.arange(len(weight), device=weight.device)
    if len(rows) <= _COMPARED_OUTPUTS:
        return rows
    # An odd stride reaches every place in a kernel's tiles, whose sides are powers of two.
    return torch.cat([rows[:: len(rows) // _COMPARED_OUTPUTS + 1 | 1], rows[-64:]])


def _has_integers(weight: Weight) -> bool:
    return isinstance(weight, Quantized) and weight.code.is_integer


def _in_8_bits(x: Tensor) -> Tensor:
    """A kernel for integers may round its input so, which alone can use up the tolerance."""
    padded = F.pad(x.float(), (0, -x.shape[-1] % ACTIVATION_BLOCK))
    blocks = padded.unflatten(-1, (-1, ACTIVATION_BLOCK))
    step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    rounded: Tensor = ((blocks / step).round() * step).flatten(-2)
    return rounded[..., : x.shape[-1]].to(x.dtype).contiguous()


def _at_least(x: Tensor, like: Tensor) -> Tensor:
    """Widens an input for the reference, whose output is float32."""
    return x.float() if like.dtype == torch.float32 else x


def _same(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours == theirs) | (ours.isnan() & theirs.isnan())
