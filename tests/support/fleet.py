"""A coordinator and workers as real processes on loopback, with no operator.

    with running_fleet(decode={"tensor_parallel": 2}, transport="Tcp") as fleet:
        assert_greedy(fleet.model, prompt, fleet.complete(prompt, 8).tokens)
        fleet.assert_settled()

Every keyword that is not named here is a field of `pd_engine.settings`.
"""

import contextlib
import json
import shutil
import tempfile
import urllib.error
import urllib.request
import uuid
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import tiny_llama
from tests.support.fleet_client import Call
from tests.support.fleet_processes import Process, free_port
from tests.support.fleet_waiting import DEADLINE_SECONDS, until

MODEL_NAME = "model"
RUNNING = []
"""The fleets whose logs a failed test should show."""

_DEFAULTS = {
    "secret": "a test's secret",
    "served_names": MODEL_NAME,
    "dtype": "float32",
    "device": "Cpu",
    "kv_cache_tokens": 8192,
    "peer_seconds": 60,  # A busy test machine is no fault. Tests of the timers set their own.
    "transfer_seconds": 60,
}
_ENVIRONMENT = {"UCX_TLS": "tcp", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_LOG_TAIL_CHARACTERS = 6000
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Worker:
    """The pods of one worker. Signals go to all of them."""

    def __init__(self, pods):
        self.pods = pods
        self.settings = pods[0].settings
        self.name, self.incarnation = self.settings["name"], self.settings["incarnation"]

    @property
    def alive(self):
        return all(pod.alive for pod in self.pods)

    def kill(self):
        for pod in self.pods:
            pod.kill()

    def freeze(self):
        for pod in self.pods:
            pod.freeze()

    def thaw(self):
        for pod in self.pods:
            pod.thaw()


class Fleet:
    def __init__(self, model=None, environment=None, **settings):
        self.model = model or tiny_llama()
        self.port, self.admin_port, self.link_port = free_port(), free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        self.settings = _DEFAULTS | {"model": self.model} | settings
        self.workers = {}
        """The latest of each name."""
        self._environment = _ENVIRONMENT | (environment or {})
        self._processes = []
        self._folder = Path(tempfile.mkdtemp(prefix="pdcluster-fleet-"))

    def __enter__(self):
        RUNNING.append(self)
        self.start_coordinator()
        return self

    def __exit__(self, kind, error, traceback):
        RUNNING.remove(self)
        if isinstance(error, Exception):
            print(self.logs())
        for process in self._processes:
            process.kill()
        shutil.rmtree(self._folder)

    @property
    def prefill(self):
        return self.workers["prefill-0"]

    @property
    def decode(self):
        return self.workers["decode-0"]

    def start_coordinator(self, **settings):
        """Always on the same ports, so kill the last one first."""
        ports = {"port": self.port, "admin_port": self.admin_port, "link_port": self.link_port}
        self.coordinator = self._start("coordinator", "coordinator", ports | settings)
        return self.coordinator

    def start_worker(self, role, name=None, followers=None, **settings):
        """Returns at once. With `pod_count`, starts that many pods; `followers` sets all but pod 0."""
        name = name or f"{role}-{sum(w.settings['role'] == role for w in self.workers.values())}"
        own = {"role": role, "name": name, "incarnation": uuid.uuid4().hex[:8]}
        own |= {"coordinators": f"127.0.0.1:{self.link_port}", "rank_port": free_port()}
        own = own | settings
        pods = [self._start("worker", name, own | {"pod_index": 0})]
        for index in range(1, (self.settings | own).get("pod_count", 1)):
            pods.append(self._start("worker", name, own | (followers or {}) | {"pod_index": index}))
        self.workers[name] = Worker(pods)
        return self.workers[name]

    def restart(self, worker, **settings):
        """A new incarnation with the same name, ports and settings."""
        worker.kill()
        return self.start_worker(
            **worker.settings | {"incarnation": uuid.uuid4().hex[:8]} | settings
        )

    def wait_ready(self, *workers):
        """Until these workers are `Ready`; or else all that are alive now, and requests are served."""
        expected = workers or [worker for worker in self.workers.values() if worker.alive]

        def ready():
            assert self.coordinator.alive, "the coordinator exited"
            for worker in expected:
                assert worker.alive, f"{worker.name} exited: {worker.pods[0].last_words}"
            with contextlib.suppress(urllib.error.URLError, ConnectionError):
                status = self.status()
                listed = {
                    each["incarnation"] for each in status["workers"] if each["state"] == "Ready"
                }
                serves = bool(workers) or self.health() == 200
                return serves and all(worker.incarnation in listed for worker in expected)
            return False

        until(ready, seconds=2 * DEADLINE_SECONDS, every=0.1)

    def send(self, prompt, max_tokens, *, stream=True, **parameters):
        """Returns a `Call` at once. It is greedy and ignores the end of sequence, unless told."""
        body = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": max_tokens, "stream": stream}
        body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        if stream:
            body["stream_options"] = {"include_usage": True}
        key = self.settings.get("api_key")
        return Call(
            self.port, body | parameters, {"authorization": f"Bearer {key}"} if key else None
        )

    def complete(self, prompt, max_tokens, *, stream=False, **parameters):
        """Returns the `Answer`, which must be no error."""
        answer = self.send(prompt, max_tokens, stream=stream, **parameters).result()
        assert answer.code == "ok", answer
        return answer

    def complete_all(self, prompts, max_tokens, **parameters):
        """The same, for several prompts at once."""
        calls = [self.send(prompt, max_tokens, **parameters) for prompt in prompts]
        answers = [call.result() for call in calls]
        assert [answer.error for answer in answers if answer.code != "ok"] == []
        return answers

    def health(self):
        try:
            _get(f"{self.url}/health")
        except urllib.error.HTTPError as error:
            with error:
                return error.code
        return 200

    def status(self):
        return json.loads(_get(f"{self.admin_url}/admin/fleet"))

    def view(self, worker):
        """The worker's entry in /admin/fleet, or None."""
        listed = self.status()["workers"]
        return next((each for each in listed if each["incarnation"] == worker.incarnation), None)

    def timeline(self, answer):
        return json.loads(_get(f"{self.admin_url}/admin/requests/{answer.request_id}"))

    def metric(self, name, **labels):
        """The sum of the samples of `pdcluster_NAME` that have these labels."""
        families = text_string_to_metric_families(_get(f"{self.admin_url}/metrics"))
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"pdcluster_{name}" and labels.items() <= sample.labels.items()
        )

    def assert_settled(self):
        """Waits until no request, route or block is outstanding, on any worker that is not lost."""
        try:
            until(lambda: _is_settled(self.status()))
        except AssertionError:
            raise AssertionError(f"the fleet did not settle: {self.status()}") from None

    def logs(self):
        return "\n".join(
            f"--- {process.log_path.stem}\n{process.log[-_LOG_TAIL_CHARACTERS:]}"
            for process in self._processes
        )

    def _start(self, program, name, settings):
        process = Process(program, name, self.settings | settings, self._environment, self._folder)
        self._processes.append(process)
        return process


@contextlib.contextmanager
def running_fleet(prefill=None, decode=None, kind=Fleet, **settings):
    """Each pool is one worker's own settings, or a list of them. By default it is one plain worker."""
    with kind(**settings) as fleet:
        for role, pool in [("prefill", prefill), ("decode", decode)]:
            for own in pool if isinstance(pool, list) else [pool or {}]:
                fleet.start_worker(role, **own)
        fleet.wait_ready(*fleet.workers.values())
        fleet.wait_ready()
        yield fleet


def _get(url):
    with _direct.open(url, timeout=DEADLINE_SECONDS) as response:
        return response.read().decode()


def _is_settled(status):
    living = [worker for worker in status["workers"] if worker["state"] != "Lost"]
    tiers = [worker[tier] for worker in living for tier in ("blocks", "hostBlocks")]
    return (
        not any(status["requests"].values())
        and not any(worker["routes"] for worker in status["workers"])
        and not any(worker["waiting"] for worker in living)
        and all(tier["free"] + tier["cached"] == tier["total"] for tier in tiers)
    )
