"""Runs our own fleet for a comparison, through `pdcluster up`, as a user would."""

import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server import (
    CONTEXT_TOKENS,
    KV_TOKENS,
    MODEL,
    OUTPUT,
    POLL_SECONDS,
    BenchmarkError,
    Server,
    bind,
    free_port,
    halves_of_the_cores,
)
from pd_admin.fleet import FLEET_PATH, FleetView, WorkerView


class Fleet(Server):
    def __init__(self, name: str, model: str = MODEL) -> None:
        super().__init__(name, model)
        self.admin_port = free_port()
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"

    def workers(self) -> list[WorkerView]:
        listed = FleetView.model_validate_json(self.wait_for(self.admin_url + FLEET_PATH)).workers
        return [worker for worker in listed if worker.state == "Ready"]

    def metric(self, name: str) -> float:
        """Returns the sum over all of the metric's labels."""
        text = self.wait_for(f"{self.admin_url}/metrics").decode()
        families = text_string_to_metric_families(text)
        if values := [s.value for family in families for s in family.samples if s.name == name]:
            return sum(values)
        raise BenchmarkError(f"{self.name} has no metric {name}")

    def rank_cpu_seconds(self) -> float:
        ranks = [psutil.Process(pid) for worker in self.workers() for pid in worker.rank_pids]
        return sum(sum(rank.cpu_times()[:2]) for rank in ranks)

    def wait_for_workers(self, count: int) -> None:
        while len(self.workers()) < count:
            self.check_progress()
            time.sleep(POLL_SECONDS)


@contextmanager
def up(
    name: str,
    prefill: int,
    decode: int,
    *,
    pool: Mapping[str, Any] = {},
    prefill_pool: Mapping[str, Any] = {},
    environment: Mapping[str, str] = {},
    **sections: Any,
) -> Iterator[Fleet]:
    """With no prefill worker, the fleet is aggregated. The pools and `sections` go into the spec."""
    shared = {"device": "Cpu", "kvCacheTokens": KV_TOKENS, **pool}
    spec: dict[str, Any] = {
        "model": {"name": MODEL, "dtype": "bfloat16", "maxContextTokens": CONTEXT_TOKENS},
        "prefill": {"replicas": prefill, **shared, **prefill_pool},
        "decode": {"replicas": decode, **shared},
        "kvCache": {"prefixCaching": False},
        "routing": {"disaggregation": "Always" if prefill else "Adaptive"},
        **sections,
    }
    kind = {"apiVersion": "pdcluster.dev/v1alpha1", "kind": "PDCluster"}
    scripts = Path(sys.executable).parent
    with Fleet(name, spec["model"]["name"]) as fleet:
        fleet.api_key = environment.get("PDCLUSTER_API_KEY", "")
        manifest = OUTPUT / f"{name}.yaml"
        manifest.write_text(
            json.dumps({**kind, "metadata": {"name": name}, "spec": spec}, indent=2)
        )
        fleet.launch(
            [
                *(scripts / "pdcluster", "up", manifest),
                *("--port", fleet.port, "--admin-port", fleet.admin_port),
                *("--dashboard-port", free_port()),
            ],
            {
                "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}",
                "HF_HUB_OFFLINE": "1",
                **environment,
            },
        )
        fleet.wait_for_workers(prefill + decode)
        fleet.wait_for_first_answer()
        yield fleet


@contextmanager
def pinned(
    name: str,
    prefill: int,
    decode: int,
    *,
    pool: Mapping[str, Any] = {},
    environment: Mapping[str, str] = {},
    **sections: Any,
) -> Iterator[Fleet]:
    """Two workers, each confined to its own half of the cores. The coordinator may use any."""
    halves = halves_of_the_cores()
    threads = {"OMP_NUM_THREADS": str(len(halves[0]))}
    with up(
        name, prefill, decode, pool=pool, environment={**environment, **threads}, **sections
    ) as fleet:
        for worker, cores in zip(fleet.workers(), halves, strict=True):
            bind(map(psutil.Process, [worker.pid, *worker.rank_pids]), cores)
        yield fleet
