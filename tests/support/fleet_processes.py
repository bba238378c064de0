"""Engine processes as a test sees them: started from settings, signalled from outside."""

import contextlib
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys

import psutil

from tests.support.fleet_waiting import DEADLINE_SECONDS, until

_PORTS = range(12000, 20000)
"""Below the ports that the kernel and `pdcluster up` hand out, so that neither can take one."""
_PORTS_PER_PROCESS = 400


def free_port():
    """Returns a port that no other test process will choose, even while nothing listens on it."""
    _, own_ports = _claim_ports()
    for port in itertools.islice(own_ports, _PORTS_PER_PROCESS):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("all of this test process's ports are in use")


@functools.cache
def _claim_ports():
    """A test process owns a range of ports for as long as it listens on the first of them."""
    for first in _PORTS[::_PORTS_PER_PROCESS]:
        with contextlib.suppress(OSError):
            claim = socket.create_server(("127.0.0.1", first))
            return claim, itertools.cycle(range(first + 1, first + _PORTS_PER_PROCESS))
    raise OSError(f"other processes have claimed all the ports in {_PORTS}")


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED, every=0.001)


def thaw(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


class Process:
    """`pd-engine PROGRAM` and its children, as one pod's container would hold them."""

    def __init__(self, program, name, settings, environment, folder):
        self.name, self.settings = name, settings
        stem = folder / f"{name}-{len(list(folder.glob('*.log')))}"
        self.log_path, self._last_words = stem.with_suffix(".log"), stem.with_suffix(".end")
        lifeline, self._lifeline = os.pipe()
        given = settings | {"lifeline_fd": lifeline, "termination_log": self._last_words}
        variables = {
            f"PDCLUSTER_{key.upper()}": str(value).lower()
            if isinstance(value, bool)
            else str(value)
            for key, value in given.items()
            if value is not None
        }
        inherited = {key: value for key, value in os.environ.items() if "PDCLUSTER_" not in key}
        with self.log_path.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "pd_engine.main", program],
                env=inherited | environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lifeline],
                process_group=0,
            )
        os.close(lifeline)
        self.pid = self._process.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def last_words(self):
        """What it wrote to its termination log."""
        return self._last_words.read_text() if self._last_words.exists() else ""

    @property
    def alive(self):
        return self._process.poll() is None

    @property
    def members(self):
        """The pids of its process group, even after it has itself exited."""
        pids = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if (
                    os.getpgid(pid) == self.pid
                    and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
                ):
                    pids.append(pid)
        return pids

    def wait(self):
        """Returns the exit code, once its children have gone too."""
        code = self._process.wait(DEADLINE_SECONDS)
        until(lambda: not self.members)
        return code

    def terminate(self):
        self._process.terminate()

    def freeze(self):
        for pid in self.members:
            freeze(pid)

    def thaw(self):
        for pid in self.members:
            thaw(pid)

    def kill(self):
        if self._lifeline is not None:
            if self.members:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
            os.close(self._lifeline)
            self._lifeline = None
            self.wait()
