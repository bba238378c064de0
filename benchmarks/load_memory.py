"""How much a rank's memory grows, at its peak, while it loads its share of the weights."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.figure import Figure, markdown
from benchmarks.server import MODEL
from pd_engine.checkpoint.files import locate
from pd_engine.models.config import parse_config, partition_of, weight_bytes
from pd_engine.protocol.topology import Shape

_RANKS = [(Shape(1, 1), 0), (Shape(3, 1), 1), (Shape(1, 3), 1), (Shape(3, 2), 0)]


def run(rounds: int) -> list[Figure]:
    files = locate(MODEL)
    files.weights()
    config = parse_config(files.config())
    whole = weight_bytes(config, partition_of(config, Shape(), 0)) / 1e6
    figures = []
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for shape, rank in _RANKS:
            peaks = [
                pool.submit(_growth, files.folder, shape, rank).result() for _ in range(rounds)
            ]
            share = weight_bytes(config, partition_of(config, shape, rank)) / 1e6
            work = f"Rank {rank} of {shape.tensor}×{shape.pipeline}, of {whole:.0f} MB of weights"
            figures.append(Figure(work, "peak MB", peaks, "its share", [share] * rounds))
    return figures


def _growth(folder: Path, shape: Shape, rank: int) -> float:
    """In a fresh process, from after its imports. The pages of mapped files count."""
    import torch

    from pd_engine.checkpoint.fingerprint import fingerprint
    from pd_engine.checkpoint.tensors import Checkpoint
    from pd_engine.kernels.select import tuned_kernels
    from pd_engine.models.model import load_model

    files, device = locate(str(folder)), torch.device("cpu")
    config = parse_config(files.config())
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
