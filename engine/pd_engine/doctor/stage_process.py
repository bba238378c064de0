"""One stage in a process group of its own, so that a crash or a hang costs only that stage.

`run_stage` is the doctor's side, and `main` is the stage's. Checks pass through a file, one JSON
object a line, so those that were made before a crash are kept.
"""

import contextlib
import faulthandler
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from pd_engine import logs
from pd_engine.doctor.check import REPORT_A_BUG, Check, Context, Outcome, guarded

Device = Literal["auto", "cpu", "cuda"]

_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
_POLL_SECONDS = 0.1
_STACK_DUMP_SECONDS = 0.5
_EXIT_SECONDS = 10
_LOG_TAIL_BYTES = 3000
_STACK_LINES = 12


class Task(msgspec.Struct, frozen=True):
    stage: str
    device: Device
    full: bool
    folder: str
    deadline: float

    def file(self, suffix: str) -> Path:
        return Path(self.folder, f"{self.stage}.{suffix}")


def run_stage(task: Task) -> Generator[Check, None, None]:
    """Yields each check as the stage makes it, and one more if the stage crashes or hangs."""
    started = time.monotonic()
    task.file("stacks").touch()
    with task.file("log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, task.stage, msgspec.json.encode(task)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
            env=os.environ | _ENVIRONMENT,
        )
    seen = 0
    try:
        while True:
            status = process.poll()
            checks = recorded_checks(Path(task.folder), task.stage)
            yield from checks[seen:]
            seen = len(checks)
            if status is not None or time.monotonic() > task.deadline:
                break
            time.sleep(_POLL_SECONDS)
        if status is None:
            process.send_signal(signal.SIGUSR1)
            time.sleep(_STACK_DUMP_SECONDS)
            found = f"it did not end within {task.deadline - started:.0f} s, and was killed"
            remedy = f"run it alone with `--stage {task.stage}`, which gives it all the time"
            yield Check("time limit", Outcome.FAILED, found, remedy, detail=_last_state(task))
        elif status:
            yield Check("crash", Outcome.FAILED, *_explain(status), detail=_last_state(task))
    finally:
        _kill(process)


def recorded_checks(folder: Path, stage: str) -> list[Check]:
    """Those that a stage has made so far. The last line may still be incomplete."""
    path = folder / f"{stage}.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [msgspec.json.decode(line, type=Check) for line in lines]


def _explain(status: int) -> tuple[str, str]:
    if status == -signal.SIGKILL:
        return "it was killed, most likely for lack of memory", "give the doctor more memory"
    ending = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
    return f"its process ended {ending}", REPORT_A_BUG


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Ends all that the stage started, and waits, so that the next stage finds the GPU empty."""
    members = []
    for other in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(other.pid) == process.pid:
                other.kill()
                members.append(other)
    wait_until_gone(members)
    process.poll()
    assert process.stdin
    process.stdin.close()


def wait_until_gone(processes: list[psutil.Process]) -> None:
    """A zombie counts as gone once its threads have ended: a container may never reap it."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while time.monotonic() < deadline and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                time.sleep(0.01)


def tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace").strip()


def _last_state(task: Task) -> str:
    """The end of the stage's log, and the innermost frames of each of its threads."""
    threads = task.file("stacks").read_text().split("\n\n")
    stacks = ["\n".join(thread.splitlines()[:_STACK_LINES]) for thread in threads]
    return "\n".join([tail(task.file("log")), *stacks]).strip()


def _end_with_the_doctor(lifeline: int) -> None:
    """The pipe closes however the doctor dies, even by SIGKILL."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _checks(task: Task) -> Iterator[Check]:
    # As in a rank: by default, torch's idle threads spin on cores that other processes need.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    import torch

    # This counts GPUs as a rank does, and opens no CUDA context.
    cuda = task.device == "cuda" or (task.device == "auto" and torch.cuda.device_count() > 0)
    folder, named = Path(task.folder), task.device != "auto"
    context = Context("cuda" if cuda else "cpu", task.full, folder, task.deadline, named)
    yield from importlib.import_module(f"pd_engine.doctor.{task.stage}").checks(context)


def main() -> None:
    task = msgspec.json.decode(sys.argv[2], type=Task)  # argv[1] is the stage's name, for `ps`
    stacks = os.open(task.file("stacks"), os.O_WRONLY)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    threading.Thread(target=_end_with_the_doctor, args=[os.dup(0)], daemon=True).start()
    logs.configure(task.stage, "text")
    with task.file("jsonl").open("ab", buffering=0) as results:
        for check in guarded(task.stage, lambda: _checks(task)):
            results.write(msgspec.json.encode(check) + b"\n")
    os._exit(0)  # Destructors of NIXL and NCCL can hang, and the checks are already recorded.


if __name__ == "__main__":
    main()
