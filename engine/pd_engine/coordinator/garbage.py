"""Keeps Python's garbage collector from pausing the streams.

A collection stops the process for as long as it takes to walk the objects of its generation. Left to
itself, Python walks all of them just when a burst of connections has made them many.
"""

import asyncio
import gc
import sys

_NEVER = 2**31 - 1
_CHECK_SECONDS = 5
_DUE, _OVERDUE = 30, 300
"""In collections of the middle generation since the last full one."""
_SWOLLEN_BLOCKS = 500_000
"""Walking this many more objects takes a noticeable part of a second."""


async def collect_between_bursts() -> None:
    gc.freeze()  # Otherwise every full collection would walk the imported libraries.
    # One step of a thousand streams makes more short-lived objects than the default threshold allows.
    gc.set_threshold(20_000, 1, _NEVER)
    usual = sys.getallocatedblocks()
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        age = gc.get_count()[2]
        if age >= _OVERDUE or (age >= _DUE and sys.getallocatedblocks() < usual + _SWOLLEN_BLOCKS):
            gc.collect()
            usual = sys.getallocatedblocks()
