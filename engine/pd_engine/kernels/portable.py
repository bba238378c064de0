"""The kernels in plain torch: they run anywhere, and the tuned ones are tested against them."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from pd_engine.kernels import portable_experts
from pd_engine.kernels.expert_options import Gating, Routing
from pd_engine.kernels.interface import Choices, Expert, KVShape, Layers
from pd_engine.kernels.portable_attention import TorchAttention
from pd_engine.kernels.portable_experts import ExpertList
from pd_engine.kernels.portable_sampling import TorchSampling
from pd_engine.kernels.quantized import Quantized, Weight, concatenated, dequantized, rows_of


class TorchKernels(TorchAttention, TorchSampling):
    """Only `experts` reads a tensor's value on the host, which no CUDA graph could hold."""

    name = "torch"

    def pack(self, weight: Weight) -> Weight:
        if isinstance(weight, Quantized):
            return weight.compact()
        if not _suits_onednn(weight):
            return weight.contiguous()
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
        return packed

    def pack_gated(self, gate: Weight, up: Weight) -> Weight:
        return self.pack(concatenated([gate, up]))

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, Quantized):
            return F.linear(x, dequantized(weight, x.dtype), bias)
        if not weight.is_mkldnn:
            return F.linear(x, weight, bias)
        if len(x) == 0:
            return x.new_empty(0, len(weight))
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return out

    def gated_linear(self, x: Tensor, weight: Weight, gelu: bool = False) -> Tensor:
        gate, up = self.linear(x, weight).chunk(2, dim=-1)
        return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up

    def pack_vocabulary(self, weight: Weight) -> Weight:
        """Not in oneDNN's layout, from which no row can be read back."""
        return weight.compact() if isinstance(weight, Quantized) else weight.contiguous()

    def look_up(self, tokens: Tensor, vocabulary: Weight, dtype: torch.dtype) -> Tensor:
        return rows_of(vocabulary, tokens, dtype)

    def logits(self, x: Tensor, vocabulary: Weight) -> Tensor:
        return self.linear(x, vocabulary)

    def add(self, x: Tensor, residual: Tensor) -> None:
        residual.add_(x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normalized = F.rms_norm(x.float(), weight.shape, eps=eps)
        return (normalized.to(weight.dtype) * weight).to(x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def rms_norm_heads(self, heads: Tensor, weight: Tensor, eps: float) -> None:
        heads.copy_(self.rms_norm(heads, weight, eps))

    def router_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float())

    def route(self, logits: Tensor, routing: Routing, selection_bias: Tensor | None) -> Choices:
        return portable_experts.route(logits, routing, selection_bias)

    def pack_experts(self, experts: Iterable[Expert], held: range, gating: Gating) -> ExpertList:
        return ExpertList([expert.packed(self.pack) for expert in experts], held, gating)

    def experts(self, x: Tensor, choices: Choices, weights: ExpertList) -> Tensor:
        return portable_experts.mix(x, choices, weights, self.linear)

    def record(self, layers: Layers, hidden_size: int, kv_shape: KVShape) -> None:
        return None


def _suits_onednn(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.numel() and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32
