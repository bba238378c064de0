"""Two of the implementations do not exist on every platform. Where they do, they must work."""

import platform
import sys

collect_ignore = []
if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
    collect_ignore += [
        "test_huge_pages.py",
        "test_native.py",
        "test_native_experts.py",
        "test_native_quantized.py",
        "test_native_replay.py",
        "test_select.py",
    ]
if sys.platform != "linux":
    collect_ignore += ["test_triton.py"]
