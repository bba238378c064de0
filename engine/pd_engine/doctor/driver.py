"""Finds out why torch can or cannot use a GPU. `probe` gathers the facts, and `diagnose` reads them."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from pd_engine.doctor.check import Check, failed, ok

_LIBRARY = "libcuda.so.1"
_LIBRARY_FOLDERS = (
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
    "/run/nvidia/driver/usr/lib/x86_64-linux-gnu",
    "/usr/lib/wsl/lib",
)
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"
_GIVE_A_GPU = "in a pod, request nvidia.com/gpu; under Docker, pass --gpus all"
_INIT_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": f"no GPU is exposed to this process: {_GIVE_A_GPU}",
    "CUDA_ERROR_STUB_LIBRARY": "take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH",
    "CUDA_ERROR_SYSTEM_NOT_READY": "start nvidia-fabricmanager, which a node with NVSwitch needs",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": (
        f"{_LIBRARY} and the kernel's module are of different versions: reboot after a driver "
        "upgrade, and keep other copies of the library off LD_LIBRARY_PATH"
    ),
}


@dataclass(frozen=True, kw_only=True)
class DriverFacts:
    cards: int = 0
    """NVIDIA GPUs on the PCI bus. A container sees its node's, even those that it was not given."""
    device_files: int = 0
    driver_cuda: tuple[int, int] | None = None
    """The newest CUDA that the driver supports, or None if its library cannot be loaded."""
    library_folder: str = ""
    """A folder that holds the library, whether or not the loader looks there."""
    init_error: str = ""
    torch_cuda: str | None = None
    visible_devices: str | None = None
    torch_gpus: int = 0

    @property
    def has_gpu(self) -> bool:
        return bool(self.cards or self.device_files or self.torch_gpus)


def probe() -> DriverFacts:
    driver_cuda, init_error = _ask_driver()
    return DriverFacts(
        cards=sum(
            (card / "vendor").read_text().strip() == _NVIDIA
            and (card / "class").read_text().startswith(_DISPLAY_CONTROLLER)
            for card in Path("/sys/bus/pci/devices").glob("*")
        ),
        device_files=len(list(Path("/dev").glob("nvidia[0-9]*"))),
        driver_cuda=driver_cuda,
        library_folder=next((f for f in _LIBRARY_FOLDERS if Path(f, _LIBRARY).exists()), ""),
        init_error=init_error,
        torch_cuda=torch.version.cuda,
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        torch_gpus=torch.cuda.device_count(),
    )


def _ask_driver() -> tuple[tuple[int, int] | None, str]:
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None, ""
    version, name = ctypes.c_int(), ctypes.c_char_p()
    library.cuDriverGetVersion(ctypes.byref(version))
    error = ""
    if code := library.cuInit(0):
        library.cuGetErrorName(code, ctypes.byref(name))
        error = name.value.decode() if name.value else f"CUDA error {code}"
    return (version.value // 1000, version.value % 1000 // 10), error


def diagnose(facts: DriverFacts) -> Check:
    """Names the first thing that keeps torch from a GPU."""
    if facts.torch_cuda is None:
        remedy = "use the CUDA engine image or a CUDA build of torch, or pass --device cpu"
        return failed("driver", "torch is built without CUDA, so it cannot use a GPU", remedy)
    if facts.driver_cuda is None:
        return failed("driver", *_missing_library(facts))
    if facts.init_error == "CUDA_ERROR_NO_DEVICE" and facts.visible_devices is not None:
        found = f"CUDA_VISIBLE_DEVICES={facts.visible_devices!r} leaves no GPU visible"
        return failed("driver", found, "unset it, or list GPUs that `nvidia-smi -L` shows")
    if facts.init_error:
        remedy = _INIT_REMEDIES.get(facts.init_error, "run nvidia-smi on the node, and read dmesg")
        return failed("driver", f"the driver does not start: {facts.init_error}", remedy)
    major, minor = facts.driver_cuda
    found = f"the driver supports CUDA {major}.{minor}, and torch is built for {facts.torch_cuda}"
    # A driver runs programs that were built for any minor version of its own major one.
    if major < (needed := int(facts.torch_cuda.partition(".")[0])):
        remedy = f"install a driver for CUDA {needed}, or a build of torch for CUDA {major}"
        return failed("driver", found, remedy)
    if not facts.torch_gpus:
        return failed("driver", f"{found}, but torch sees no GPU", _GIVE_A_GPU)
    return ok("driver", found)


def _missing_library(facts: DriverFacts) -> tuple[str, str]:
    if facts.library_folder:
        found = f"{_LIBRARY} is in {facts.library_folder}, but the loader does not find it"
        return found, f"add {facts.library_folder} to LD_LIBRARY_PATH"
    if facts.device_files:
        return (
            f"there is a GPU under /dev, but the loader does not find {_LIBRARY}",
            "run with NVIDIA's container runtime and NVIDIA_DRIVER_CAPABILITIES=compute,utility, "
            "or add the driver's folder to LD_LIBRARY_PATH",
        )
    if facts.cards:
        return (
            f"the machine has {facts.cards} NVIDIA GPU(s), but this process has no driver for them",
            f"install NVIDIA's driver on the node; {_GIVE_A_GPU}; or pass --device cpu",
        )
    return "this machine has no NVIDIA GPU and no driver", "run on a GPU node, or pass --device cpu"
