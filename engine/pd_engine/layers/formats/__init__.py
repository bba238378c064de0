"""The ways in which a checkpoint stores the matrices of linear layers, one to a file.

A format only reads, into a plain tensor or a `kernels.quantized.Quantized`. So a new one is a file
that says from the config how each matrix is `Stored`, and a line in `_METHODS`.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pd_engine.checkpoint.options import Options, load_failed
from pd_engine.checkpoint.quantization import QUANTIZATION_FILES, stated_quantization
from pd_engine.layers.formats.awq import read_awq
from pd_engine.layers.formats.compressed_tensors import read_compressed_tensors
from pd_engine.layers.formats.fp8 import read_fp8
from pd_engine.layers.formats.gptq import read_gptq
from pd_engine.layers.formats.interface import WeightFormat
from pd_engine.layers.formats.modelopt import read_modelopt
from pd_engine.layers.formats.mxfp4 import read_mxfp4
from pd_engine.layers.formats.plain import PLAIN
from pd_engine.layers.formats.rounded import rounded_format

_METHODS = {
    "awq": read_awq,
    "compressed-tensors": read_compressed_tensors,
    "fbgemm_fp8": read_fp8,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
}
"""By `quant_method`."""


def read_weight_format(
    fields: Mapping[str, Any], text: Options, quantize: str | None, fp8_cache: bool
) -> WeightFormat:
    """`fields` is the whole config, `text` its text model, and the rest is from the spec."""
    stated = stated_quantization(fields, text)
    if stated is None:
        return rounded_format(quantize) if quantize else PLAIN
    options, implied = stated
    method = options.get("quant_method", str, implied)
    if not method and options.fields.get("quant_algo"):
        method = "modelopt"
    if method not in _METHODS:
        fault = "is not implemented" if method else "must say how the weights are quantized"
        raise options.refusal("quant_method", f"{fault}; the engine reads {', '.join(_METHODS)}")
    weight_format = _METHODS[method](options)
    if fp8_cache:
        _require_fp8_kv_scales(options)
    if quantize:
        raise load_failed(
            f"spec.model.quantize: {quantize} is for plain weights, and this checkpoint is "
            f"{weight_format.name}; leave the field unset"
        )
    if options.file in QUANTIZATION_FILES:
        return replace(weight_format, variant=json.dumps(options.fields, sort_keys=True))
    return weight_format


def _require_fp8_kv_scales(options: Options) -> None:
    """An FP8 cache uses the checkpoint's `k_scale` and `v_scale`, each as one scale for FP8."""
    for section in options, options.section("quantization"):
        section.only("kv_cache_quant_algo", "FP8")
    scheme = options.section("kv_cache_scheme")
    scheme.only("strategy", "tensor")
    scheme.only("type", "float")
    scheme.only("num_bits", 8)
