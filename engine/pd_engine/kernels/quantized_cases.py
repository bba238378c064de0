"""Random quantized weights of any scheme, for the self-check, `pd-engine doctor` and the tests."""

import math

import torch
from torch import Tensor

from pd_engine.kernels.quantized import Quantized
from pd_engine.kernels.scheme import Code, Scheme

SCHEMES = {
    "FP8 by channel": Scheme(Code.FP8),
    "FP8 by block": Scheme(Code.FP8, 128),
    "int8": Scheme(Code.INT8, 32, "bfloat16"),
    "int8 with zero points": Scheme(Code.INT8, zeros=True),
    "int4": Scheme(Code.INT4, 32, "bfloat16"),
    "AWQ": Scheme(Code.INT4, 128, "float16", zeros=True),
    "GPTQ in activation order": Scheme(Code.INT4, 32, "float16", zeros=True, shuffled=True),
    "MXFP4": Scheme(Code.FP4, 32, "uint8"),
    "NVFP4": Scheme(Code.FP4, 16, "float8_e4m3fn", factors=True),
}
"""Between them they have every code, every dtype of scale and every option."""

_CPU = torch.device("cpu")
_POOL = 65_521
"""Tensors repeat this many random numbers, so that filling one is a copy."""
_TYPICAL = {Code.INT8: 80, Code.INT4: 5, Code.FP8: 100, Code.FP4: 3}


def random_quantized(
    scheme: Scheme,
    outputs: int,
    inputs: int,
    columns: range | None = None,
    device: torch.device = _CPU,
) -> Quantized:
    """The `columns` of a matrix that keeps activations near 1. Its groups follow from its shape."""

    def filled(pool: Tensor, *shape: int) -> Tensor:
        count = math.prod(shape)
        return pool.to(device).repeat(-(-count // len(pool)))[:count].view(shape)

    code, columns = scheme.code, columns or range(inputs)
    held, size = scheme.groups(inputs, columns), min(_POOL, outputs * inputs)
    places = torch.arange(inputs)
    if scheme.shuffled:
        places = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    groups = places[columns.start : columns.stop] // scheme.group_size(inputs) - held.start

    codes = torch.randint(2**code.bits, (size,), dtype=torch.uint8)
    if code is Code.FP8:
        codes[codes & 127 == 127] = 1  # that is NaN
    typical = 1 / (_TYPICAL[code] * inputs**0.5)
    scales = (torch.rand(size) + 0.5) * (1 if scheme.factors else typical)
    if scheme.scale_dtype == "uint8":
        scales = scales.log2().round() + 127
    scales = scales.to(getattr(torch, scheme.scale_dtype))
    zeros = torch.randint(code.middle // 2, 3 * code.middle // 2, (size,), dtype=torch.uint8)
    return Quantized(
        code,
        filled(codes, outputs, len(columns)),
        groups.int().to(device),
        filled(scales, outputs, len(held)),
        filled(zeros, outputs, len(held)) if scheme.zeros else None,
        filled((torch.rand(size) + 0.5) * typical, outputs) if scheme.factors else None,
    )
