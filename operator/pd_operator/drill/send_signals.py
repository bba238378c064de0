"""Kills or freezes some of a fleet's processes: `python -c SOURCE FAULT MARKER SECONDS PID...`

This is a separate program that uses only the standard library, so that its source can be sent into
a pod, and so that it can resume frozen processes even if the drill dies. It resumes them when its
input has a line or ends, when it gets a signal, or after SECONDS.

A pid may be stale, or may belong to another machine. So no signal is sent unless every process has
MARKER, a `NAME=value`, in its environment. The program prints `ok`, or the reason why it refuses.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def _environment(pid: int) -> list[bytes]:
    if sys.platform != "linux":
        return subprocess.run(["ps", "eww", "-p", str(pid)], capture_output=True).stdout.split()
    with suppress(OSError):
        return Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return []


def _send(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):  # Ranks exit by themselves once their leader has died.
            os.kill(pid, number)


def main(fault: str, marker: str, seconds: float, pids: list[int]) -> None:
    for pid in pids:
        if pid == 1:
            sys.exit("it is pid 1 of its container, which takes no signal from inside")
        if marker.encode() not in _environment(pid):
            sys.exit(f"pid {pid} is not one of its processes here, or belongs to another user")
    if fault != "freeze":
        _send(pids if fault == "kill" else [], signal.SIGKILL)
        print("ok", flush=True)
        return
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    try:
        _send(pids, signal.SIGSTOP)
        print("ok", flush=True)
        select.select([sys.stdin], [], [], seconds)
    finally:
        _send(pids, signal.SIGCONT)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), [int(pid) for pid in sys.argv[4:]])
