"""The doctor's stages, in the order in which they run."""

from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    """Also the name of its module in this package."""
    title: str
    share: int
    """Its part of the time limit, which is about its seconds in a full run on a GPU."""
    full_only: bool = False
    advisory: bool = False
    """Whether its failures are only warnings, because serving does not depend on it."""


STAGES = (
    Stage("devices", "Devices and driver", 25),
    Stage("kernels", "Tuned kernels against torch", 100),
    Stage("transports", "KV transports, RDMA and GPUDirect", 40),
    Stage("logprobs", "Logprobs against transformers", 110, full_only=True),
    Stage("speed", "Steps against the device's limits", 45, full_only=True),
    Stage("fleet", "A fleet through HTTP, and its faults", 130, full_only=True),
    Stage("ranks", "Families, sampling, the cache and several ranks", 60, full_only=True),
    Stage("baseline", "The same steps in transformers", 50, full_only=True, advisory=True),
)


def time_limit(stage: Stage, later: list[Stage], seconds_left: float) -> float:
    """Its share counts double, so a slow stage has room, and a hung one leaves the others time."""
    return seconds_left * 2 * stage.share / (2 * stage.share + sum(each.share for each in later))
