"""Finds the fastest kernels that this machine can run, or says why there are none."""

import functools
import platform

import torch

from pd_engine.kernels.cores import quota_cores
from pd_engine.kernels.interface import KernelError, Kernels
from pd_engine.kernels.portable import TorchKernels

NATIVE_SYSTEMS = {"Linux x86_64": "AVX2", "Linux aarch64": "NEON's dot products"}
"""Where the native kernels are built, and the least that they need of the CPU there."""


def tuned_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    """Raises `KernelError`. Like `torch_kernels`, it sets torch's thread count for this process."""
    threads = _threads()
    torch.set_num_threads(threads)
    match device.type:
        case "cpu":
            return _native(dtype, threads)
        case "cuda":
            return _triton(device, dtype)
        case _:
            raise KernelError(f"there are no tuned kernels for {device.type}")


def torch_kernels() -> Kernels:
    torch.set_num_threads(_threads())
    return TorchKernels()


@functools.cache
def _threads() -> int:
    """Torch's own count follows the CPU affinity and OMP_NUM_THREADS, until `_native` lowers it."""
    threads = torch.get_num_threads()
    return min(threads, quota_cores() or threads)


def _native(dtype: torch.dtype, threads: int) -> Kernels:
    if (system := f"{platform.system()} {platform.machine()}") not in NATIVE_SYSTEMS:
        raise KernelError(
            f"the native kernels are for {' and '.join(NATIVE_SYSTEMS)}, not {system}"
        )
    try:
        from pd_engine.kernels.native import DTYPES, NativeKernels, instruction_sets
    except ImportError:
        remedy = "install a C compiler (GCC 11 or later) and Python's headers, and reinstall"
        raise KernelError(f"the native kernels were not built; {remedy}") from None
    if dtype not in DTYPES:
        raise KernelError(f"the native kernels are for bfloat16 and float32, not {dtype}")
    if not (available := instruction_sets()):
        raise KernelError(f"the native kernels need {NATIVE_SYSTEMS[system]}, which this CPU lacks")
    # What is left to torch is small, and its OpenMP threads would spin on the kernels' cores.
    torch.set_num_threads(1)
    return NativeKernels(available[0], dtype, threads)


def _triton(device: torch.device, dtype: torch.dtype) -> Kernels:
    try:
        from pd_engine.kernels.cuda import TritonKernels

        kernels = TritonKernels(torch.cuda.get_device_properties(device).multi_processor_count)
        # Only a launch shows whether Triton has its C compiler, its cache folder and this GPU.
        ones = torch.ones(1, 16, device=device, dtype=dtype)
        kernels.rms_norm(ones, ones[0], 1.0)
    except Exception as error:
        raise KernelError(f"Triton cannot run here: {error}") from error
    return kernels
