"""The processor, the GPUs and their driver, and what Triton needs in order to compile."""

import os
import platform
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

from pd_engine.doctor import driver
from pd_engine.doctor.check import Check, Context, Outcome, failed, guarded, ok, warning
from pd_engine.kernels.cores import quota_cores
from pd_engine.kernels.select import NATIVE_SYSTEMS

_GIB = 2**30
_PACKAGES = ("pdcluster", "torch", "triton", "nixl", "transformers")
_BFLOAT16_CAPABILITY = (8, 0)
_USED_BY_OTHERS_BYTES = 2 * _GIB
"""More than this process's own CUDA context takes."""


def checks(context: Context) -> Iterator[Check]:
    yield ok("software", f"{_versions()}; the checks run on {context.device}")
    yield _processor()
    if not context.cuda:
        yield _native_kernels()
        if context.device_was_named:
            return
    facts = driver.probe()
    if not (context.cuda or facts.has_gpu):
        yield ok("driver", "this machine has no NVIDIA GPU, so none is needed")
        return
    yield (diagnosis := driver.diagnose(facts))
    if diagnosis.outcome is Outcome.OK:
        for index in range(facts.torch_gpus):
            yield from guarded(f"GPU {index}", partial(_gpu, index))
        yield c_compiler()
        yield from guarded("Triton's cache", triton_cache)
        yield from guarded("Triton's driver", _triton_driver)


def _versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        try:
            found.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)


def _processor() -> Check:
    cores = min(torch.get_num_threads(), quota_cores() or torch.get_num_threads())
    memory = psutil.virtual_memory().total
    vectors = torch.backends.cpu.get_cpu_capability()
    found = (
        f"{platform.machine()} with {vectors}, {cores} usable core(s), "
        f"and {memory / _GIB:.0f} GiB of memory in the machine"
    )
    return ok("processor", found, cores=cores, memoryBytes=memory)


def _native_kernels() -> Check:
    name, slower = "native kernels", "so the slower torch kernels will serve"
    if (system := f"{platform.system()} {platform.machine()}") not in NATIVE_SYSTEMS:
        return warning(
            name, f"there are none for {system}, {slower}", "use Linux on x86-64 or arm64"
        )
    try:
        from pd_engine.kernels.native import instruction_sets
    except ImportError as error:
        remedy = "install a C compiler and Python's headers, and reinstall pdcluster"
        return warning(name, f"the extension does not load ({error}), {slower}", remedy)
    if not (available := instruction_sets()):
        needed = NATIVE_SYSTEMS[system]
        return warning(name, f"this CPU lacks {needed}, {slower}", f"use a CPU that has {needed}")
    return ok(name, f"the extension loads, and can use {', '.join(available)}")


def _gpu(index: int) -> Check:
    name, gpu = f"GPU {index}", torch.cuda.get_device_properties(index)
    found = f"{gpu.name}, {gpu.total_memory / _GIB:.0f} GiB, capability {gpu.major}.{gpu.minor}"
    try:
        free, total = torch.cuda.mem_get_info(index)
        torch.ones(8, device=torch.device("cuda", index)).sum().item()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        remedy = (
            "see in nvidia-smi that the GPU is healthy, has room and is not in exclusive use, and "
            f"that this build of torch ({' '.join(torch.cuda.get_arch_list())}) supports it"
        )
        return failed(name, f"{found}, cannot compute: {reason}", remedy)
    figures = {"memoryBytes": total, "freeBytes": free}
    if (gpu.major, gpu.minor) < _BFLOAT16_CAPABILITY:
        remedy = "serve with dtype float16, and expect the doctor's checks in bfloat16 to fail"
        return warning(name, f"{found}, has no bfloat16 arithmetic", remedy, **figures)
    if total - free > _USED_BY_OTHERS_BYTES:
        found += f", has {(total - free) / _GIB:.0f} GiB in use already"
        remedy = "stop the other processes on it, or --full may run out of memory"
        return warning(name, found, remedy, **figures)
    return ok(name, found, **figures)


def c_compiler() -> Check:
    """Triton builds a Python extension the first time that it launches a kernel."""
    wanted = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, wanted)), None)
    if compiler is None:
        found = f"Triton needs one, and there is no {' or '.join(wanted)} on PATH"
        return failed("C compiler", found, "install gcc, or set CC to a C compiler")
    header = Path(sysconfig.get_paths("posix_prefix")["include"], "Python.h")
    if not header.exists():
        found = f"Triton needs {header}, which is missing"
        return failed(
            "C compiler", found, "install Python's headers, as in the package python3-dev"
        )
    return ok("C compiler", f"{compiler}, with Python's headers")


def triton_cache() -> Check:
    from triton import knobs

    name, folder = "Triton's cache", Path(knobs.cache.dir)
    remedy = "set TRITON_CACHE_DIR to a folder that can be written to and is not mounted noexec"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return failed(name, f"cannot write to {folder}: {error.strerror}", remedy)
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        return failed(name, f"libraries cannot be loaded from {folder}", remedy)
    return ok(name, f"{folder} can be written to")


def _triton_driver() -> Check:
    """Triton looks for the driver's library by its own rules, and links an extension against it."""
    from triton.runtime import driver as triton_driver

    try:
        target = triton_driver.active.get_current_target()
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        remedy = (
            "mend the C compiler and the cache if they failed above; otherwise set "
            "TRITON_LIBCUDA_PATH to the folder that holds libcuda.so.1"
        )
        return failed("Triton's driver", f"it cannot be built: {reason}", remedy)
    return ok("Triton's driver", f"it is built, and compiles for {target.backend} {target.arch}")
