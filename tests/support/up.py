"""Runs `pdcluster up` as a user would, on free ports, with the tiny model unless told otherwise.

with Up(tmp_path, {"decode": {"replicas": 2}}) as up:
    httpx.post(f"{up.url}/v1/completions", ...)
    up.apply({"decode": {"replicas": 1}})
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import yaml

from tests.support.checkpoints import tiny_llama

PDCLUSTER = str(Path(sys.executable).with_name("pdcluster"))
FREE_PORTS = ("--port", "0", "--admin-port", "0", "--dashboard-port", "0")
DEADLINE_SECONDS = 180


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


class Up:
    """Entering waits until everything is as specified, unless `wait` is false."""

    def __init__(self, folder, spec=None, *, name="chat", env=None, options=FREE_PORTS, wait=True):
        self.name = name
        self.file = Path(folder) / f"{name}.yaml"
        self.spec = spec or {}
        if "name" not in self.spec.get("model", {}):
            self.spec = merged({"model": {"name": str(tiny_llama())}}, self.spec)
        self._log = Path(folder) / f"{name}.log"
        self._command = [PDCLUSTER, "up", str(self.file), *options]
        self._env = (
            os.environ | {"PDCLUSTER_LOG_FORMAT": "text", "TMPDIR": str(folder)} | (env or {})
        )
        self._wait = wait
        self._generation = 1
        self._descendants = set()

    def __enter__(self):
        self._save()
        with self._log.open("wb") as log:
            # In a session of its own, as under a terminal, whatever runs the tests.
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._env, start_new_session=True
            )
        try:
            if self._wait:
                self.wait_until_settled()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(self.output)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def url(self):
        return self._address("API")

    @property
    def admin_url(self):
        return self._address("admin")

    @property
    def dashboard_url(self):
        return self._address("dashboard")

    def fleet(self):
        return httpx.get(f"{self.admin_url}/admin/fleet", timeout=DEADLINE_SECONDS).json()

    def workers(self, role=None, state="Ready"):
        listed = self.fleet()["workers"]
        return [w for w in listed if role in (None, w["role"]) and state in (None, w["state"])]

    def apply(self, changes, *, wait=True):
        """Merges `changes`, which must change something, into the spec and saves the file."""
        self.spec = merged(self.spec, changes)
        self._save()
        self._generation += 1
        self.wait_for_output(f"applying generation {self._generation}\n")
        if wait:
            self.wait_until_settled()

    def wait_until_settled(self):
        self.wait_for_output(f"as specified in generation {self._generation}\n")

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.output, repr(text))

    def wait_until(self, condition, what="the condition"):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            ended = self.process.poll() is not None
            if result := condition():
                return result
            assert not ended, f"`up` exited before {what}:\n{self.output}"
            assert time.monotonic() < deadline, f"timed out waiting for {what}:\n{self.output}"
            time.sleep(0.05)

    def descendants(self):
        """Every process of the fleet that any call has seen, and that is still alive."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._descendants |= set(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._descendants if _is_alive(process)]

    def stop(self):
        """Ctrl-C, as a terminal sends it. Returns the exit code."""
        self.interrupt()
        return self.wait_for_exit()

    def wait_for_exit(self):
        def ended():
            self.descendants()
            return self.process.poll() is not None

        self.wait_until(ended, "its exit")
        return self.process.returncode

    def interrupt(self):
        self.descendants()
        os.killpg(self.process.pid, signal.SIGINT)

    def kill(self):
        self.descendants()
        self.process.kill()
        self.process.wait()
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _address(self, label):
        pattern = re.compile(rf"^  {label} +(https?://\S+)\n", re.MULTILINE)
        return self.wait_until(lambda: pattern.search(self.output), f"the {label} address")[1]

    def _save(self):
        manifest = {
            "apiVersion": "pdcluster.dev/v1alpha1",
            "kind": "PDCluster",
            "metadata": {"name": self.name},
            "spec": self.spec,
        }
        self.file.write_text(yaml.safe_dump(manifest))


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
