"""The doctor's stages, in the order in which they run."""

from typing import NamedTuple


class Stage(NamedTuple):
    name: str
    """Also the name of its module in this package."""
    title: str
    share: int
    """Its part of the time limit, which is about its seconds in a full run on a GPU."""
    full_only: bool = False


STAGES = (
    Stage("devices", "Devices and driver", 25),
    Stage("fleet", "A fleet through HTTP, and its faults", 150, full_only=True),
)
