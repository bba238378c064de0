"""How much a rank's memory grows, at its peak, while it loads its share of the weights."""

import json
import multiprocessing
import re
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.figure import Figure, markdown
from benchmarks.server import MODEL
from pd_engine.checkpoint.files import ModelFiles, locate
from pd_engine.models.config import parse_config, partition_of, weight_bytes
from pd_engine.protocol.topology import Shape

_RANKS = [(Shape(1, 1), 0), (Shape(3, 1), 1), (Shape(1, 3), 1), (Shape(3, 2), 0)]
_INT4_RANKS = [(Shape(1, 1), 0), (Shape(4, 1), 1), (Shape(1, 3), 1)]
_INT4_LIMIT = 1.5
_GPTQ_SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128},
}
"""Those of SmolLM2-1.7B."""


def run(rounds: int) -> list[Figure]:
    files = locate(MODEL)
    files.weights()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):

        def figure(model: ModelFiles, quantize: str | None, shape: Shape, rank: int) -> Figure:
            config = parse_config(model.config(), quantize=quantize)
            whole, share = (
                weight_bytes(config, partition_of(config, *part)) / 1e6
                for part in ((Shape(), 0), (shape, rank))
            )
            work = f"Rank {rank} of {shape.tensor}×{shape.pipeline}, of {whole:.0f} MB"
            work += f" ({config.weight_format.name})"
            arguments = model.folder, quantize, shape, rank
            peaks = [pool.submit(_growth, *arguments).result() for _ in range(rounds)]
            limit = _INT4_LIMIT if "int4" in work else None
            return Figure(work, "peak MB", peaks, "its share", [share] * rounds, at_most=limit)

        pool.submit(_write_gptq, files, Path(scratch)).result()
        return [
            *[figure(files, None, *rank) for rank in _RANKS],
            *[figure(files, "Int4", *rank) for rank in _RANKS[:2]],
            *[figure(locate(scratch), None, *rank) for rank in _INT4_RANKS],
        ]


def _write_gptq(like: ModelFiles, folder: Path) -> None:
    """What loading takes does not depend on the values, so they are all ones."""
    import torch
    from safetensors.torch import save_file

    fields = like.config() | _GPTQ_SIZES
    (folder / "config.json").write_text(json.dumps(fields))
    shutil.copy(like.folder / "tokenizer.json", folder)
    dtypes = {"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16}
    tensors = {
        piece.name: torch.ones(piece.shape, dtype=dtypes.get(suffix, torch.bfloat16))
        for layer in parse_config(fields).whole.walk()
        for piece in layer.slices
        if (suffix := piece.name.rpartition(".")[2]) != "g_idx"
    }
    save_file(tensors, folder / "model.safetensors")


def _growth(folder: Path, quantize: str | None, shape: Shape, rank: int) -> float:
    """In a fresh process, from after its imports. The pages of mapped files count."""
    import torch

    from pd_engine.checkpoint.fingerprint import fingerprint
    from pd_engine.checkpoint.tensors import Checkpoint
    from pd_engine.kernels.select import tuned_kernels
    from pd_engine.models.model import load_model

    files, device = locate(str(folder)), torch.device("cpu")
    config = parse_config(files.config(), quantize=quantize)
    kernels = tuned_kernels(device, getattr(torch, config.dtype))
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = _peak_megabytes()
    checkpoint = Checkpoint(files.weights())
    fingerprint(checkpoint, files.assets(), config.dtype, from_hub=False)
    load_model(config, partition_of(config, shape, rank), checkpoint, kernels, device, lambda x: x)
    return _peak_megabytes() - before


def _peak_megabytes() -> float:
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


if __name__ == "__main__":
    print(markdown(run(rounds=1)))
