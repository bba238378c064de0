"""Keeps a process with several threads from holding on to the memory of its largest requests.

glibc gives each thread a heap of its own, and a heap keeps what was freed in it. Requests that came one
after another, each to another thread, would then take as much memory as if they had come at once.
"""

import ctypes
import platform

# From <malloc.h>.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

_SETTINGS = {
    _M_ARENA_MAX: 1,
    _M_MMAP_THRESHOLD: 2**20,  # A block of this size goes back to the system when it is freed.
    _M_TRIM_THRESHOLD: 2**24,
}


def share_one_heap() -> None:
    """Call it before any thread starts."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)
