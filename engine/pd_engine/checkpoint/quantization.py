"""The places where a checkpoint says that its weights are quantized."""

from collections.abc import Mapping
from typing import Any

from pd_engine.checkpoint.options import Options

MODELOPT_FILE = "hf_quant_config.json"
QUANTIZATION_FILES = {
    MODELOPT_FILE: "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""What each method's tools write beside a `config.json` that may say nothing."""

_SECTIONS = ("quantization_config", "compression_config", "quantization")
"""In `config.json`: those of `transformers`, of early `compressed-tensors`, and of MLX."""
_METHOD_KEYS = ("quant_algo", "kv_cache_quant_algo", "quant_method", "bits", "w_bit")


def names_a_method(file: Options) -> bool:
    """ModelOpt also writes its file for plain weights, and then names no method in it."""
    sections = file, file.section("quantization")
    return any(each.fields.get(key) is not None for each in sections for key in _METHOD_KEYS)


def stated_quantization(fields: Mapping[str, Any], text: Options) -> tuple[Options, str] | None:
    """Returns the options of the quantization, and its method if their place implies one.

    `fields` is from `ModelFiles.config`, and `text` is its text model. ModelOpt's file comes first,
    because ModelOpt leaves the `config.json` of an FP8 model that it quantizes further as it was.
    """
    beside = [
        (Options(Options(fields).get(name, dict), file=name), method)
        for name, method in QUANTIZATION_FILES.items()
        if name in fields
    ]
    inside = [
        (config.section(name), "")
        for config in (Options(fields), text)
        for name in _SECTIONS
        if config.fields.get(name) not in (None, {})
    ]
    return next(iter(beside if MODELOPT_FILE in fields else inside + beside), None)
