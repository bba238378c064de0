"""`python -m benchmarks.operator_scale [--clusters 100]`: the operator under many PDClusters.

It starts the control plane of e2e/cluster, with no nodes, and runs the operator under the chart's
service account. Pods have no containers, and this program answers for kubelet and coordinators.
Each PDCluster has ten pods. A tenth of the number runs first, to show how the costs grow.
"""

import argparse
import asyncio
import ipaddress
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from pd_operator.api import names
from pd_operator.kube import kinds
from pd_operator.kube.build.owner import ADMIN_PORT
from pd_operator.kube.client import NAMESPACE_FILE
from pd_operator.kube.kinds import Kind, Object

CHECKOUT = Path(__file__).resolve().parents[1]
SCRIPTS = CHECKOUT / "e2e/cluster"
POD_NETWORK = ipaddress.ip_network("10.201.0.0/16")
PODS_PER_CLUSTER = 10
DELETIONS = 21
IDLE_SECONDS = 30
TIMEOUT_SECONDS = 1200


@dataclass(frozen=True)
class Result:
    converge_seconds: float
    cpu_seconds: float
    peak_mib: float
    recreate_seconds: float
    idle_cores: float


class FakePods:
    """Stands in for the kubelet and the coordinators of one namespace."""

    def __init__(self, api: aiohttp.ClientSession, namespace: str) -> None:
        self.api = api
        self.namespace = namespace
        self.pods: dict[str, dict[str, Object]] = defaultdict(dict)
        self.ready: set[str] = set()
        self._addresses = map(str, POD_NETWORK.hosts())
        self._cluster_at: dict[str, str] = {}
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], bool]) -> None:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not condition():
                self._changed.clear()
                await self._changed.wait()

    async def run_pods(self) -> None:
        async with asyncio.TaskGroup() as group:
            async for change, pod in self._watch(kinds.POD):
                pods = self.pods[pod["metadata"]["labels"][names.CLUSTER_LABEL]]
                if change == "ADDED":
                    pods[pod["metadata"]["name"]] = pod
                    group.create_task(self._start(pod))
                elif change == "DELETED":
                    del pods[pod["metadata"]["name"]]

    async def follow_clusters(self) -> None:
        async for _, cluster in self._watch(kinds.CLUSTER):
            conditions = cluster.get("status", {}).get("conditions", [])
            ready = any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)
            (self.ready.add if ready else self.ready.discard)(cluster["metadata"]["name"])

    async def answer(self, request: web.BaseRequest) -> web.Response:
        if request.path != "/admin/fleet":
            return web.Response()
        pods = self.pods[self._cluster_at[request.url.host or ""]].values()
        workers = [
            {"name": labels[names.WORKER_LABEL], "incarnation": labels[names.INCARNATION_LABEL]}
            | {"role": labels[names.ROLE_LABEL], "revision": labels[names.REVISION_LABEL]}
            | {"state": "Ready", "fingerprint": "0", "transport": "Nixl"}
            for labels in (pod["metadata"]["labels"] for pod in pods)
            if names.WORKER_LABEL in labels
        ]
        return web.json_response({"uptimeSeconds": 60, "canServe": True, "workers": workers})

    async def _watch(self, kind: Kind) -> AsyncIterator[tuple[str, Object]]:
        query = {"watch": "true"}
        while True:  # the server ends a watch that falls behind
            async with self.api.get(kind.path(self.namespace), params=query) as response:
                async for line in response.content:
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise ConnectionError(f"the watch of {kind.plural}: {event['object']}")
                    query["resourceVersion"] = event["object"]["metadata"]["resourceVersion"]
                    yield event["type"], event["object"]
                    self._changed.set()

    async def _start(self, pod: Object) -> None:
        address, now = next(self._addresses), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self._cluster_at[address] = pod["metadata"]["labels"][names.CLUSTER_LABEL]
        engine = {"name": "engine", "ready": True, "state": {"running": {"startedAt": now}}}
        status = {
            "phase": "Running",
            "podIP": address,
            "startTime": now,
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [engine],
        }
        path = kinds.POD.path(self.namespace, f"{pod['metadata']['name']}/status")
        headers = {"Content-Type": "application/merge-patch+json"}
        await self.api.patch(path, json={"status": status}, headers=headers)


def _manifest(name: str) -> Object:
    unscheduled = {"spec": {"schedulerName": "none"}}
    pool = {"replicas": 4, "template": unscheduled}
    spec = {"model": {"name": "none"}, "prefill": pool, "decode": pool}
    spec["coordinator"] = {"replicas": 2, "template": unscheduled}
    return {
        "apiVersion": names.API_VERSION,
        "kind": "PDCluster",
        "metadata": {"name": name},
        "spec": spec,
    }


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def _recreate_seconds(fake: FakePods, cluster: str) -> float:
    before = set(fake.pods[cluster])
    victim = max(name for name in before if "-decode-" in name)
    started = time.monotonic()
    await fake.api.delete(kinds.POD.path(fake.namespace, victim))
    await fake.until(lambda: bool(fake.pods[cluster].keys() - before))
    return time.monotonic() - started


async def _measure(fake: FakePods, operator: psutil.Process, count: int) -> Result:
    clusters = [f"fleet{number}" for number in range(count)]

    def settled() -> bool:
        return len(fake.ready) == count and all(
            len(fake.pods[c]) == PODS_PER_CLUSTER for c in clusters
        )

    started, cpu = time.monotonic(), _cpu_seconds(operator)
    for name in clusters:
        await fake.api.post(kinds.CLUSTER.path(fake.namespace), json=_manifest(name))
    await fake.until(settled)
    converge_seconds, cpu_seconds = time.monotonic() - started, _cpu_seconds(operator) - cpu

    delays = []
    for number in range(DELETIONS):
        delays.append(await _recreate_seconds(fake, clusters[number * 7 % count]))
        await fake.until(settled)
    cpu = _cpu_seconds(operator)
    await asyncio.sleep(IDLE_SECONDS)
    idle_cores = (_cpu_seconds(operator) - cpu) / IDLE_SECONDS
    peak_kib = Path(f"/proc/{operator.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    return Result(
        converge_seconds, cpu_seconds, int(peak_kib) / 1024, statistics.median(delays), idle_cores
    )


async def _trial(api_url: str, count: int) -> Result:
    namespace = f"scale-{count}"
    _run("kubectl", "create", "namespace", namespace)
    _run("kubectl", "wait", "--for=create", "serviceaccount/default", "--namespace", namespace)
    pod = {"KUBERNETES_SERVICE_HOST": "10.200.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
    program = Path(sys.executable).with_name("pdcluster")
    operator = await asyncio.create_subprocess_exec(
        program, "operator", "--namespace", namespace, env=os.environ | pod, stderr=subprocess.PIPE
    )
    assert operator.stderr
    print((await operator.stderr.readline()).decode(), end="", file=sys.stderr)  # it has started

    async def print_warnings(log: asyncio.StreamReader) -> None:
        async for line in log:
            if b'"level": "info"' not in line:
                print(line.decode(), end="", file=sys.stderr)

    api = aiohttp.ClientSession(
        api_url, raise_for_status=True, timeout=aiohttp.ClientTimeout(), read_bufsize=2**20
    )
    async with api, asyncio.TaskGroup() as group:
        fake = FakePods(api, namespace)
        server = web.ServerRunner(web.Server(fake.answer, access_log=None))
        await server.setup()
        await web.TCPSite(server, "0.0.0.0", ADMIN_PORT, backlog=1024).start()
        watches = [group.create_task(fake.run_pods()), group.create_task(fake.follow_clusters())]
        group.create_task(print_warnings(operator.stderr))
        try:
            return await _measure(fake, psutil.Process(operator.pid), count)
        finally:
            operator.kill()
            await operator.wait()
            await server.cleanup()
            for watch in watches:
                watch.cancel()


def _run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def _inside(count: int) -> None:
    """Runs in the control plane's namespaces, so its routes and /run do not affect the host."""
    _run("ip", "route", "add", "local", str(POD_NETWORK), "dev", "lo")
    _run(
        "helm", "install", "pdcluster", CHECKOUT / "charts/pdcluster", "--set=replicas=0", "--wait"
    )
    account = NAMESPACE_FILE.parent
    account.mkdir(parents=True)
    NAMESPACE_FILE.write_text("default")
    (account / "token").write_text(_run("kubectl", "create", "token", "pdcluster-operator").strip())
    shutil.copy(Path(os.environ["KUBECONFIG"]).with_name("ca.crt"), account)

    sizes = (count // 10, count)
    with subprocess.Popen(
        ["kubectl", "proxy", "--port=0"], stdout=subprocess.PIPE, text=True
    ) as proxy:
        assert proxy.stdout
        try:
            url = f"http://{proxy.stdout.readline().split()[-1]}"
            small, large = (asyncio.run(_trial(url, size)) for size in sizes)
        finally:
            proxy.terminate()

    print(
        "| | "
        + " | ".join(f"{n} PDClusters, {n * PODS_PER_CLUSTER} pods" for n in sizes)
        + " | Ratio |"
    )
    print("|---|---|---|---|")
    for title, field in (
        ("Seconds until all are Ready", "converge_seconds"),
        ("The operator's CPU seconds until then", "cpu_seconds"),
        ("Its peak memory, MiB", "peak_mib"),
        ("Seconds to recreate a deleted pod, median", "recreate_seconds"),
        ("Cores that it uses once settled", "idle_cores"),
    ):
        less, more = getattr(small, field), getattr(large, field)
        print(f"| {title} | {less:.3g} | {more:.3g} | {more / less:.1f} |")


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.operator_scale", description=__doc__
    )
    parser.add_argument(
        "--clusters", type=int, default=100, choices=range(10, 1001, 10), metavar="N"
    )
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        _inside(arguments.clusters)
        return 0
    if subprocess.run([SCRIPTS / "in.sh", "true"], stderr=subprocess.DEVNULL).returncode == 0:
        sys.exit(
            "error: a cluster is running; end it with e2e/cluster/down.sh, or set CLUSTER_HOME"
        )
    _run(SCRIPTS / "install.sh")
    _run(SCRIPTS / "down.sh")
    try:
        _run("env", "NODES=0", SCRIPTS / "up.sh")
        inside = [sys.executable, "-P", __file__, "--inside", f"--clusters={arguments.clusters}"]
        return subprocess.run([SCRIPTS / "in.sh", "-b", "cp", *inside]).returncode
    finally:
        _run(SCRIPTS / "down.sh")


if __name__ == "__main__":
    sys.exit(main())
