"""How the host hands small arrays to a device, and gets results back, without waiting for it.

A GPU runs its queue of work behind the host. A CPU has no queue, so there all of this is immediate.
"""

from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor


class DeviceEvent(Protocol):
    """A point in a device's queue."""

    def query(self) -> bool:
        """Whether the device has passed it."""

    def synchronize(self) -> None:
        """Blocks the host until the device has passed it."""

    def wait(self) -> None:
        """Holds back the work that is queued on the current stream from now on, but not the host."""


def record_event(device: torch.device) -> DeviceEvent:
    """Marks the end of what the current stream has queued. Other streams and transfers do not count."""
    if device.type != "cuda":
        return torch.cpu.Event()
    event: DeviceEvent = torch.cuda.current_stream(device).record_event()
    return event


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """The result holds its values only once an event that is recorded after this has passed."""
    return tensor.to("cpu", non_blocking=True)
