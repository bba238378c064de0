"""Which device a rank computes on."""

import os

import torch

from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings


def claim_device(settings: WorkerSettings, rank: int) -> torch.device:
    """The n-th rank of a pod takes its n-th visible GPU, or an equal share of its cores."""
    ranks = settings.local_ranks
    gpus = 0 if settings.device == "Cpu" else torch.cuda.device_count()
    if settings.device != "Cuda" and not gpus:
        if len(ranks) > 1 and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // len(ranks)))
        return torch.device("cpu")
    if torch.version.cuda is None:
        raise FatalError(
            Cause.NO_GPU,
            f"device is Cuda, but torch {torch.__version__} is built without CUDA; "
            "use the CUDA engine image, or set device to Cpu",
        )
    if gpus < len(ranks):
        raise FatalError(
            Cause.NO_GPU,
            f"{len(ranks)} rank(s) here need a GPU each, and {gpus} are visible; check the driver "
            "and the pool's resources, use fewer ranks a pod, or set device to Cpu",
        )
    device = torch.device("cuda", ranks.index(rank))
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:
        raise FatalError(Cause.NO_GPU, f"cannot use {device}: {error}".splitlines()[0]) from None
    return device


def gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None
