"""The autoscaler on real processes, under `pdcluster up`."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.up import DEADLINE_SECONDS, PDCLUSTER, Up

# Clients that only waited their turn would offer no more than one worker can serve. So most are
# refused and try again, which is too much for it on a machine of any speed.
SPEC = {
    "prefill": {"kvCacheTokens": 4096},
    "decode": {"kvCacheTokens": 4096, "maxBatchRequests": 1},
    "coordinator": {"maxQueuedRequests": 1},
    "timeouts": {"peerSeconds": 30, "replaceSeconds": 2},
    "autoscaling": {
        "timeToFirstTokenSeconds": 60,
        "interTokenSeconds": 10,
        "decode": {"maxReplicas": 2},
        "scaleDownSeconds": 5,
    },
}


def status(up):
    port = up.admin_url.rpartition(":")[2]
    command = [PDCLUSTER, "status", "--admin-port", port, "-o", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def attainment(up):
    metrics = httpx.get(f"{up.dashboard_url}/metrics", timeout=DEADLINE_SECONDS).text
    gauge = 'pdcluster_operator_autoscaler_attainment_ratio{namespace="",pdcluster="chat"} '
    return float(metrics.partition(gauge)[2].partition("\n")[0] or 0)


@pytest.mark.timeout(600)
def test_a_step_in_load_grows_the_right_pool_and_it_shrinks_afterwards(tmp_path):
    stop = threading.Event()

    def ask(url):
        body = {"model": "chat", "prompt": "Once upon", "max_tokens": 2000, "ignore_eos": True}
        with httpx.Client(timeout=DEADLINE_SECONDS) as client:
            while not stop.is_set():
                reply = client.post(f"{url}/v1/completions", json=body)
                if reply.status_code == 429:
                    stop.wait(1)
                else:
                    assert reply.raise_for_status().json()["usage"]["completion_tokens"] == 2000

    with Up(tmp_path, SPEC, env={"OMP_NUM_THREADS": "1"}) as up, ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(ask, up.url) for _ in range(6)]
        try:
            up.wait_for_output("The decode pool goes from 1 to 2")
            up.wait_until(lambda: len(up.workers("decode")) == 2, "a second decode worker")
            up.wait_until(lambda: 0 < attainment(up) < 1, "answers and refusals to be counted")
            shown = status(up)["autoscaling"]["pools"]
        finally:
            stop.set()
        for client in clients:
            client.result()
        assert [shown[role]["desiredReplicas"] for role in ("prefill", "decode")] == [1, 2]

        up.wait_for_output("The decode pool goes from 2 to 1")
        up.wait_until(lambda: len(up.workers("decode")) == 1, "a decode worker's drain")
        assert "The prefill pool goes" not in up.output
