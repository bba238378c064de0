"""The autoscaler on real processes, under `pdcluster up`."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.up import DEADLINE_SECONDS, PDCLUSTER, Up

# A decode worker has room for one request, so clients that wait their turn are too many for it on
# a machine of any speed. The latencies are generous for the same reason.
SPEC = {
    "prefill": {"kvCacheTokens": 4096},
    "decode": {"kvCacheTokens": 4096, "maxBatchRequests": 1},
    "timeouts": {"peerSeconds": 30, "replaceSeconds": 2},
    "autoscaling": {
        "timeToFirstTokenSeconds": 60,
        "interTokenSeconds": 10,
        "attainment": 0.9999,
        "decode": {"maxReplicas": 2},
        "scaleDownSeconds": 5,
    },
}


def status(up):
    port = up.admin_url.rpartition(":")[2]
    command = [PDCLUSTER, "status", "--admin-port", port, "-o", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.timeout(600)
def test_a_step_in_load_grows_the_right_pool_and_it_shrinks_afterwards(tmp_path):
    stop = threading.Event()

    def ask(url):
        body = {"model": "chat", "prompt": "Once upon", "max_tokens": 200, "ignore_eos": True}
        with httpx.Client(timeout=DEADLINE_SECONDS) as client:
            while not stop.is_set():
                answer = client.post(f"{url}/v1/completions", json=body).raise_for_status().json()
                assert answer["usage"]["completion_tokens"] == 200

    with Up(tmp_path, SPEC, env={"OMP_NUM_THREADS": "1"}) as up, ThreadPoolExecutor() as threads:
        clients = [threads.submit(ask, up.url) for _ in range(3)]
        try:
            up.wait_for_output("The decode pool goes from 1 to 2")
            up.wait_until(lambda: len(up.workers("decode")) == 2, "a second decode worker")
            shown = status(up)["autoscaling"]["pools"]
            metrics = httpx.get(f"{up.dashboard_url}/metrics", timeout=DEADLINE_SECONDS).text
        finally:
            stop.set()
        for client in clients:
            client.result()
        assert [shown[role]["desiredReplicas"] for role in ("prefill", "decode")] == [1, 2]
        assert (
            'pdcluster_operator_autoscaler_attainment_ratio{namespace="",pdcluster="chat"} 1.0'
            in metrics
        )

        up.wait_for_output("The decode pool goes from 2 to 1")
        up.wait_until(lambda: len(up.workers("decode")) == 1, "a decode worker's drain")
        assert "The prefill pool goes" not in up.output
