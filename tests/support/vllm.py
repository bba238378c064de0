"""Local fleets whose workers are vLLM, or its stand-in, and the faults that they are put through."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import httpx
import psutil

from benchmarks.peer_install import VENV
from pd_engine.vllm.wire import Metrics
from tests.support import vllm_stand_in
from tests.support.fleet_client import Call
from tests.support.fleet_waiting import until
from tests.support.up import Up, merged


class VllmUp(Up):
    def __init__(self, folder, spec=None, *, real=True, **options):
        programs = Path(folder) / "bin"
        programs.mkdir(exist_ok=True)
        self._hold = programs / vllm_stand_in.HOLD
        if real:
            assert (VENV / "bin/vllm").exists(), "`make test-vllm` installs vLLM"
            (programs / "vllm").symlink_to(VENV / "bin/vllm")
        else:
            source = Path(vllm_stand_in.__file__).read_text()
            (programs / "vllm").write_text(f"#!{sys.executable}\n{source}")
            (programs / "vllm").chmod(0o755)
        pool = {"device": "Cpu", "kvCacheTokens": 16384}
        usual = {
            "engine": {"name": "Vllm", "args": ["--enforce-eager"]},
            "model": {"dtype": "float32", "servedNames": ["model"]},
            "prefill": pool,
            "decode": pool,
            "kvCache": {"blockSize": 32},
            "timeouts": {"queueSeconds": 170},
        }
        env = {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "UCX_TLS": "tcp",
            "OMP_NUM_THREADS": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
        if "name" not in (spec or {}).get(
            "model", {}
        ):  # With the tiny model, it starts in half the time.
            env |= {"TORCHDYNAMO_DISABLE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            usual["engine"]["args"] += ["--distributed-executor-backend=uni"] * real
        super().__init__(folder, merged(usual, spec or {}), env=env, **options)

    def send(self, prompt, max_tokens, **parameters):
        body = {"model": "model", "prompt": prompt, "max_tokens": max_tokens, "stream": True}
        body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        body |= {"stream_options": {"include_usage": True}}
        return Call(httpx.URL(self.url).port, body | parameters)

    @contextlib.contextmanager
    def unfinished_streams(self):
        """The stand-in ends no stream in this block, however long the block takes."""
        self._hold.touch()
        try:
            yield
        finally:
            self._hold.unlink()

    def complete(self, prompt, max_tokens, **parameters):
        answer = self.send(prompt, max_tokens, **parameters).result()
        assert answer.code == "ok", answer
        return answer

    def events(self, answer):
        timeline = httpx.get(f"{self.admin_url}/admin/requests/{answer.request_id}").json()
        return [event["event"] for event in timeline["events"]]

    def wait_for_pair(self):
        until(lambda: self.fleet()["canServe"] and len(self.workers()) == 2, 180, every=0.5)

    def wait_until_empty(self):
        """By vLLM's own metrics, and by the adapter's."""

        def empty(worker):
            used = Metrics(httpx.get(f"{vllm_url(worker)}/metrics").text).cache_usage
            return not (used or worker["routes"] or worker["blocks"]["held"])

        self.wait_until(lambda: all(map(empty, self.workers())), "empty caches")


def vllm_url(worker):
    flags = psutil.Process(worker["rankPids"][0]).cmdline()
    return "http://127.0.0.1:" + next(flag[7:] for flag in flags if flag.startswith("--port="))


VICTIMS = {
    "the whole worker": lambda worker: [worker["pid"], *worker["rankPids"]],
    "vLLM": lambda worker: worker["rankPids"],
    "vLLM's engine": lambda worker: worker["rankPids"][-1:],
}


def send_signal(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@contextlib.contextmanager
def frozen(pids):
    send_signal(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        send_signal(pids, signal.SIGCONT)
