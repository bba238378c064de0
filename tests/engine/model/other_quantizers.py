"""Quantizes a checkpoint with AutoRound and with ModelOpt. test_soak_quantizers.py runs this file.

For each recipe it writes a checkpoint, and a file of the weights as that library dequantizes them.
"""

import json
import shutil
import sys
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def auto_round(recipe, source, folder):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    method, bits, *shuffled = recipe.split("-")
    bits, tensors, read = int(bits), load_file(source / "model.safetensors"), {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        weight, name = tensors.pop(key), key.removesuffix(".weight")
        outputs, inputs = weight.shape
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        linear.weight.data = weight
        low, high = weight.unflatten(1, (-1, 32)).aminmax(dim=2)
        scales = (high - low) / (2**bits - 2)
        zeros = (-low / scales).round() + 1
        if method == "awq":
            parts = {
                "scales": scales.T.contiguous(),
                "zeros": zeros.T.contiguous(),
                "device": "cpu",
            }
            packed = WQLinear_GEMM.from_linear(linear, bits, 32, **parts)
        else:
            kind = (qlinear_torch_zp if method == "gptq" else qlinear_torch).QuantLinear
            packed = kind(bits, 32, inputs, outputs, bias=False, g_idx=True)
            packed.device = "cpu"
            packed.pack(linear, scales, zeros, device="cpu")
        if shuffled:
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
            packed.g_idx = packed.g_idx[order]
        read[name] = packed(torch.eye(inputs)[None])[0].T
        tensors |= {f"{name}.{part}": tensor for part, tensor in packed.state_dict().items()}

    shutil.copytree(source, folder)
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors"
    )
    stated = {"quant_method": method.removesuffix("_v2"), "bits": bits, "group_size": 32}
    if method != "awq":
        stated |= {"checkpoint_format": method, "desc_act": bool(shuffled)}
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
    return read


def modelopt(recipe, source, folder):
    import modelopt.torch.quantization as mtq
    import transformers
    from modelopt.torch.export import export_hf_checkpoint

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(torch.arange(64)[None]))
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    export_hf_checkpoint(model, export_dir=folder)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(source / name, folder)
    tensors = load_file(folder / "model.safetensors")
    return {name: _dequantized(recipe, name, tensors) for name in names}


def _dequantized(recipe, name, tensors):
    from modelopt.torch.quantization import qtensor

    codes, scales = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
    kind = getattr(qtensor, f"{recipe.partition('_')[0]}QTensor")
    shape = torch.Size([len(codes), codes.shape[1] * (2 if "FP4" in recipe else 1)])
    options = {"scale": scales[:, None] if scales.dim() == 1 else scales}
    if "NVFP4" in recipe:
        options |= {"double_scale": tensors[f"{name}.weight_scale_2"], "block_sizes": {-1: 16}}
    elif "MX" in recipe:
        options["block_sizes"] = {-1: 32}
    elif "BLOCK" in recipe:
        options = {"scale": scales.view(len(codes) // 128, -1), "block_sizes": {-1: 128, -2: 128}}
    return kind(shape, torch.float32, codes).dequantize(torch.float32, **options)


if __name__ == "__main__":
    packages, source, out, *recipes = sys.argv[1:]
    sys.path.append(packages)
    for recipe in recipes:
        write = modelopt if recipe.isupper() else auto_round
        try:
            with torch.no_grad():
                read = write(recipe, Path(source), Path(out, recipe))
        except Exception:  # Only this recipe's test then fails, for want of its files.
            traceback.print_exc()
            continue
        weights = {name: weight.float().contiguous() for name, weight in read.items()}
        save_file(weights, Path(out, f"{recipe}.safetensors"))
