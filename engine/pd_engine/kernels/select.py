"""Chooses the fastest kernels that this machine can run, and logs why."""

import logging
import platform

import torch

from pd_engine.kernels.cores import quota_cores
from pd_engine.kernels.interface import Kernels
from pd_engine.kernels.portable import TorchKernels

log = logging.getLogger(__name__)


def select_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    """Also sets torch's thread count for this process."""
    # torch's own count already follows the CPU affinity and OMP_NUM_THREADS.
    threads = torch.get_num_threads()
    threads = min(threads, quota_cores() or threads)
    torch.set_num_threads(threads)
    match device.type:
        case "cpu":
            return _native(dtype, threads)
        case "cuda":
            return _triton(device, dtype)
        case _:
            return _torch(f"there are no others for {device.type}")


def _native(dtype: torch.dtype, threads: int) -> Kernels:
    if (system := f"{platform.system()} {platform.machine()}") != "Linux x86_64":
        return _torch(f"the native ones are for Linux x86_64, not {system}")
    try:
        from pd_engine.kernels.native import DTYPES, NativeKernels, instruction_sets
    except ImportError:
        return _torch(
            "the native ones were not built; install a C compiler and Python's headers, and reinstall"
        )
    if dtype not in DTYPES:
        return _torch(f"the native ones are for bfloat16 and float32, not {dtype}")
    if not (available := instruction_sets()):
        return _torch("the native ones need AVX2, which this CPU lacks")
    kernels = NativeKernels(available[0], dtype, threads)
    # What is left to torch is small, and its OpenMP threads would spin on the kernels' cores.
    torch.set_num_threads(1)
    log.info("The %s kernels serve", kernels.name, extra={"threads": kernels.threads})
    return kernels


def _triton(device: torch.device, dtype: torch.dtype) -> Kernels:
    try:
        from pd_engine.kernels.cuda import TritonKernels

        kernels = TritonKernels(torch.cuda.get_device_properties(device).multi_processor_count)
        # Only a launch shows whether Triton has its C compiler, its cache folder and this GPU.
        ones = torch.ones(1, 16, device=device, dtype=dtype)
        kernels.rms_norm(ones, ones[0], 1.0)
    except Exception as error:
        return _torch(f"Triton cannot run here: {error}")
    log.info("The %s kernels serve", kernels.name)
    return kernels


def _torch(reason: str) -> Kernels:
    log.warning("The slower torch kernels serve: %s", reason)
    return TorchKernels()
