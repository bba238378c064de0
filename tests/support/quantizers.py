"""Each published way to store a quantized matrix, with what someone else's code reads from it.

A quantizer has a checkpoint's `quantization_config`, and a function that takes a plain matrix and
returns the stored tensors by suffix, and the weights that an independent reader gets from them.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import cache_folder, tiny_checkpoint


class Quantizer(NamedTuple):
    config: dict
    store: Callable
    beside: str | None = None
    """The file that holds `config`, if `config.json` says nothing."""


def _compressed(weights, layout, weight, scales=torch.float32):
    """Both ways through `compressed-tensors`."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    dtypes = {key: getattr(torch, name[6:]) for key, name in weights.items() if "dtype" in key}
    args = QuantizationArgs(**weights | dtypes)
    rows, columns = weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    height = rows if args.strategy == "tensor" else height
    cells = F.pad(weight, (0, -columns % width, 0, -rows % height))
    cells = cells.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    tensors = {"weight": weight}
    if args.strategy == "tensor_group":
        tensors["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(
        cells.amin((1, 3)), cells.amax((1, 3)), args, tensors.get("weight_global_scale")
    )
    if args.strategy == "tensor":
        scale, zero = scale.flatten(), zero.flatten()
    tensors |= {"weight_scale": scale.to(scales).float(), "weight_zero_point": zero}

    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress(tensors, scheme)
    read = compressor.decompress(stored, scheme)["weight"].float()
    if stored["weight_scale"].dtype == torch.float32:
        stored["weight_scale"] = stored["weight_scale"].to(scales)
    return {f".{name}": tensor for name, tensor in stored.items()}, read


def compressed_tensors(layout, scales=torch.float32, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}

    def store(weight):
        stored, read = _compressed(weights, layout, weight, scales)
        return stored | ({".input_scale": torch.ones(1)} if activations else {}), read

    return Quantizer(config | {"config_groups": {"group_0": group}}, store)


def _fp8(cell, suffix, weight):
    """Read by `transformers`, which takes only whole blocks."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    (rows, columns), (height, width) = weight.shape, cell or weight.shape
    width = width or columns
    padded = F.pad(weight, (0, -columns % width, 0, -rows % height))
    cells = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales = cells.abs().amax((1, 3), keepdim=True) / 448
    codes = (cells / scales).view_as(padded).to(torch.float8_e4m3fn)
    scales = scales[:, 0, :, 0]
    read = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    stored = {".weight": codes[:rows, :columns], suffix: scales if cell else scales.squeeze()}
    return stored, read[:rows, :columns]


def _int4_groups(weight, group):
    """Unsigned codes, scales and zero points, with the inputs first."""
    groups = weight.T.unflatten(0, (-1, group))
    scales = ((groups.amax(1) - groups.amin(1)) / 15).half()
    zeros = (-groups.amin(1) / scales).round().clamp(1, 15)
    codes = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15)
    return codes.flatten(0, 1).int(), scales, zeros.int()


def _words(codes, order=range(8)):
    return sum(codes[:, source::8] << 4 * place for place, source in enumerate(order)).int()


def _awq(weight):
    """Read by the converter of `compressed-tensors`."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    codes, scales, zeros = _int4_groups(weight, 32)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    stored = {".qweight": _words(codes, order), ".qzeros": _words(zeros, order), ".scales": scales}
    converter = AutoAWQConverter(group_size=32)
    converted = converter.process({f"m{suffix}": t.contiguous() for suffix, t in stored.items()})
    converted = {name[2:]: tensor for name, tensor in converted.items()}
    converted["weight_scale"] = converted["weight_scale"].float()
    [scheme] = converter.update_config(None).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    return stored, compressor.decompress(converted, scheme)["weight"]


def _gptq(shuffled, weight):
    """`compressed-tensors` reads the same packing. A soak test reads GPTQ with AutoRound too."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    outputs, inputs = weight.shape
    order = torch.arange(inputs)
    if shuffled:
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    codes, scales, zeros = _int4_groups(weight[:, order], 32)
    groups = (order.argsort() // 32).int()
    stored = {
        ".qweight": _words(codes[order.argsort()].T).T,
        ".qzeros": _words(zeros - 1),
        ".scales": scales,
        ".g_idx": groups,
    }
    codes = unpack_from_int32(stored[".qweight"], 4, (inputs, outputs), packed_dim=0)
    zeros = unpack_from_int32(stored[".qzeros"], 4, scales.shape) + 1
    return stored, ((codes - zeros[groups]) * scales.float()[groups]).T


def _modelopt_nvfp4(weight):
    """ModelOpt has other names, and the inverse factor. A soak test runs ModelOpt itself."""
    stored, read = _compressed(_NVFP4, "nvfp4-pack-quantized", weight)
    return {
        ".weight": stored[".weight_packed"],
        ".weight_scale": stored[".weight_scale"],
        ".weight_scale_2": 1 / stored[".weight_global_scale"][0],
        ".input_scale": torch.ones(()),
    }, read


def _modelopt(algorithm, store, **more):
    config = {"quant_algo": algorithm, "exclude_modules": ["lm_head"], **more}
    return Quantizer({"quantization": config}, store, "hf_quant_config.json")


_INT4, _FP8 = {"num_bits": 4, "group_size": 32}, {"num_bits": 8, "type": "float"}
_MX = {"type": "float", "group_size": 32, "scale_dtype": "torch.uint8", "zp_dtype": "torch.uint8"}
_NVFP4 = {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": "torch.float8_e4m3fn",
}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}

QUANTIZERS = {
    "fp8-block": Quantizer(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [40, 128]},
        partial(_fp8, (40, 128), ".weight_scale_inv"),
    ),
    "fp8-tensor": Quantizer({"quant_method": "fp8"}, partial(_fp8, None, ".weight_scale")),
    "fp8-tensor-mistral": Quantizer(
        {"quant_method": "fp8", "weight_block_size": None}, partial(_fp8, None, ".weight_scale_inv")
    ),
    "fbgemm": Quantizer({"quant_method": "fbgemm_fp8"}, partial(_fp8, (1, None), ".weight_scale")),
    "ct-fp8-tensor": compressed_tensors("float-quantized", activations=_FP8, **_FP8),
    "ct-fp8-channel": compressed_tensors(
        "float-quantized", torch.bfloat16, **_FP8, strategy="channel"
    ),
    "ct-fp8-block": compressed_tensors(
        "float-quantized", **_FP8, strategy="block", block_structure=[32, 32]
    ),
    "ct-int8": compressed_tensors("int-quantized", strategy="channel"),
    "ct-int8-zeros": compressed_tensors("int-quantized", strategy="channel", symmetric=False),
    "ct-int8-packed": compressed_tensors("pack-quantized", group_size=32, symmetric=False),
    "ct-int4": compressed_tensors("pack-quantized", torch.bfloat16, **_INT4),
    "ct-int4-zeros": compressed_tensors("pack-quantized", torch.half, **_INT4, symmetric=False),
    "ct-int4-channel": compressed_tensors("pack-quantized", num_bits=4, strategy="channel"),
    "ct-int4-unpacked": compressed_tensors("int-quantized", **_INT4, symmetric=False),
    "ct-nvfp4": compressed_tensors("nvfp4-pack-quantized", **_NVFP4),
    "ct-mxfp4": compressed_tensors("mxfp4-pack-quantized", num_bits=4, **_MX),
    "ct-mxfp8": compressed_tensors("mxfp8-quantized", num_bits=8, **_MX),
    "awq": Quantizer({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, _awq),
    "awq-beside": Quantizer({"w_bit": 4, "q_group_size": 32}, _awq, "quant_config.json"),
    "gptq": Quantizer(_GPTQ, partial(_gptq, False)),
    "gptq-act-order": Quantizer(_GPTQ | {"desc_act": True}, partial(_gptq, True)),
    "modelopt-fp8": _modelopt("FP8", partial(_fp8, None, ".weight_scale")),
    "modelopt-nvfp4": _modelopt("NVFP4", _modelopt_nvfp4, group_size=16),
}


def _gpt_oss_experts(weight):
    """Random blocks, read by `transformers`. `weight` is `[experts, inputs, outputs]`."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = weight.shape
    chance = torch.Generator().manual_seed(weight.numel())
    shape = experts, outputs, inputs // 32
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=chance)
    scales = torch.randint(120, 124, shape, dtype=torch.uint8, generator=chance)
    read = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, read


GPT_OSS = "mxfp4"
_GPT_OSS = Quantizer(
    {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
    _gpt_oss_experts,
)


def quantized(source: Path, name: str) -> tuple[Path, Path]:
    """The checkpoint `source` in that format, and a plain one of what the other reader gets."""
    recipe = Path(__file__).read_text() + version("compressed-tensors")
    key = hashlib.sha256(recipe.encode()).hexdigest()[:12]
    folder = cache_folder() / f"{source.name}-{name}-{key}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=cache_folder()))
        _write(source, name, draft)
        try:
            draft.rename(folder)
        except OSError:  # another test process has just built the same one
            shutil.rmtree(draft)
    return folder / "stored", folder / "read"


def _write(source, name, folder):
    quantizer = _GPT_OSS if name == GPT_OSS else QUANTIZERS[name]
    stored, read = {}, {}
    for key, tensor in load_file(source / "model.safetensors").items():
        module = key.removesuffix(".weight")
        linear = tensor.dim() == 2 and module.endswith(("_proj", "_mqa", "w1", "w2", "w3"))
        if tensor.dim() == 3 if name == GPT_OSS else linear:
            tensors, read[key] = quantizer.store(tensor)
            stored |= {module + suffix: each for suffix, each in tensors.items()}
        elif tensor.dim() == 3 and name.startswith("ct-"):
            tensors, read[key] = _split_experts(key, tensor, quantizer.store)
            stored |= tensors
        else:
            stored[key] = read[key] = tensor
    for kind, tensors in ("stored", stored), ("read", read):
        shutil.copytree(source, folder / kind)
        tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(tensors, folder / kind / "model.safetensors", {"format": "pt"})
    write_config(folder / "stored", json.loads((source / "config.json").read_text()), quantizer)


def _split_experts(key, stack, store):
    """LLM Compressor turns each of Llama 4's stacked experts into linear layers."""
    module, _, kind = key.rpartition(".")
    projections = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    stored, read = {}, torch.empty_like(stack)
    for number, expert in enumerate(stack):
        parts = (tensor.T.chunk(len(projections)) for tensor in (expert, read[number]))
        for projection, weight, out in zip(projections, *parts, strict=True):
            tensors, out[:] = store(weight.contiguous())
            stored |= {f"{module}.{number}.{projection}{s}": each for s, each in tensors.items()}
    return stored, read


def write_config(folder, config, quantizer):
    if quantizer.beside:
        (folder / quantizer.beside).write_text(json.dumps(quantizer.config))
    else:
        config = config | {"quantization_config": quantizer.config}
    (folder / "config.json").write_text(json.dumps(config))


def gpt_oss_in_mxfp4():
    """Four ranks outnumber its experts, and two of them then cut an expert's second block of 32."""
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 96}
    return quantized(tiny_checkpoint("gpt_oss", **sizes, sliding_window=21), GPT_OSS)


def mixtral_in_activation_order():
    return quantized(tiny_checkpoint("mixtral", num_local_experts=3), "gptq-act-order")
