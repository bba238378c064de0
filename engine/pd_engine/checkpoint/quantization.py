"""The places where a checkpoint says that its weights are quantized. No such format is implemented."""

from pd_engine.checkpoint.options import Options

QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
"""What ModelOpt, AutoGPTQ and AutoAWQ write beside a `config.json` that may say nothing."""

_SECTIONS = ("quantization_config", "compression_config", "quantization")
"""In `config.json`: those of `transformers`, of early `compressed-tensors`, and of MLX."""
_METHOD_KEYS = ("quant_algo", "kv_cache_quant_algo", "quant_method", "bits", "w_bit")
_REASON = "calls for quantization, which is not implemented; use the unquantized checkpoint"


def refuse_quantized_config(config: Options) -> None:
    for name in _SECTIONS:
        if config.fields.get(name) not in (None, {}):
            _refuse_method(config.section(name))
            raise config.refusal(name, _REASON)


def refuse_quantization_file(file: Options) -> None:
    """ModelOpt also writes its file for plain weights, and then names no method in it."""
    _refuse_method(file.section("quantization"))
    _refuse_method(file)


def _refuse_method(options: Options) -> None:
    for key in _METHOD_KEYS:
        if options.fields.get(key) is not None:
            raise options.refusal(key, _REASON)
