import asyncio
import json
import socket

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from pd_operator.api.status import PDClusterStatus, PoolStatus
from pd_operator.dashboard.registry import ClusterRegistry
from pd_operator.dashboard.scraper import VIEWED_INTERVAL_SECONDS, interval_seconds
from pd_operator.dashboard.server import serve
from tests.support.canned import canned

CHAT = "namespace=team&name=chat"


def registry_with(**coordinators):
    registry = ClusterRegistry()
    status = PDClusterStatus(decode=PoolStatus(desired_replicas=3, ready_replicas=2))
    registry.publish("team", "chat", spec=None, status=status, coordinators=coordinators)
    return registry


def fetch(registry, path, method="GET"):
    async def run():
        async with (
            serve(registry, "127.0.0.1", 0) as port,
            aiohttp.ClientSession() as session,
        ):
            url = URL(f"http://127.0.0.1:{port}{path}", encoded=True)
            async with session.request(method, url) as response:
                text = await response.text()
                # However slow the machine, the first round over the coordinators ends.
                while any(c.coordinators and not c.gathered_at for c in registry.clusters.values()):
                    await asyncio.sleep(0.005)
                return response.status, response.headers, text

    return asyncio.run(run())


def document(registry, path):
    return json.loads(fetch(registry, path)[2])


def samples(registry):
    return {
        (sample.name.removeprefix("pdcluster_operator_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(registry.metrics.render().decode())
        for sample in family.samples
    }


def test_the_page_may_load_nothing_from_elsewhere():
    status, headers, text = fetch(ClusterRegistry(), "/")
    assert (status, "<title>pdcluster</title>" in text) == (200, True)
    directives = [part.split() for part in headers["Content-Security-Policy"].split(";")]
    assert ["default-src", "'none'"] in directives
    assert {word for _, *words in directives for word in words} == {"'none'", "'self'", "'script'"}


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/static/main.js", 200),
        ("GET", "/static/..%2Fserver.py", 404),
        ("GET", "/static/absent.js", 404),
        ("GET", f"/api/cluster?{CHAT}&since=yesterday", 400),
        ("POST", f"/api/cluster?{CHAT}", 405),
        ("GET", "/api/local?name=chat", 404),
        ("GET", "/metrics", 200),
        ("GET", "/healthz", 200),
    ],
)
def test_routes(method, path, status):
    assert fetch(registry_with(), path, method)[0] == status


def test_healthz_answers_before_any_cluster_is_known():
    assert fetch(ClusterRegistry(), "/healthz")[0] == 200


def test_a_taken_port_raises():
    async def run(port):
        async with serve(ClusterRegistry(), "127.0.0.1", port):
            pass

    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        asyncio.run(run(taken.getsockname()[1]))


def test_a_workers_kernels_and_warnings_reach_the_page():
    warnings = [{"reason": "KernelFallback", "message": "rotary differs from torch"}]
    worker = {"name": "w", "incarnation": "i", "role": "decode", "state": "Ready"}
    fleet = {"workers": [worker | {"kernels": "torch", "warnings": warnings}]}
    with canned({"/admin/fleet": fleet, "/metrics": ""}) as coordinator:
        registry = registry_with(only=coordinator.url)
        fetch(registry, f"/api/cluster?{CHAT}")
        (row,) = document(registry, f"/api/cluster?{CHAT}")["cluster"]["pools"]["decode"]["workers"]
    assert (row["kernels"], row["warnings"]) == ("torch", warnings)


def test_a_coordinator_that_answers_nonsense_is_shown_as_silent():
    with (
        canned({"/admin/fleet": {"workers": []}, "/metrics": ""}) as sound,
        canned({"/admin/fleet": "<html>"}) as broken,
    ):
        registry = registry_with(a=sound.url, b=broken.url)
        fetch(registry, "/healthz")
        cluster = document(registry, f"/api/cluster?{CHAT}")["cluster"]
    assert [bool(each["answer"]) for each in cluster["coordinators"]] == [True, False]
    assert cluster["health"]["headline"] == "Nothing can be served: no worker is ready."


def test_a_request_is_found_on_whichever_coordinator_has_it_and_its_id_is_only_an_id():
    timeline = {"id": "x", "startedAt": 1, "seconds": 2, "prompt": "a secret"}
    with canned({}) as other, canned({"/admin/requests/..%2Ffleet%3Fa": timeline}) as owner:
        registry = registry_with(a=other.url, b=owner.url)
        found = document(registry, f"/api/requests?{CHAT}&id=../fleet%3Fa")
    assert ([each["id"] for each in found["requests"]], found["silent"]) == (["x"], 0)
    assert "secret" not in json.dumps(found)


def test_scraping_slows_as_clusters_multiply_except_where_someone_looks():
    registry = registry_with()
    chat = registry.clusters["team", "chat"]
    alone = interval_seconds(registry, chat, now=1000)
    for index in range(99):
        registry.event("team", f"other-{index}", "Created", "")
    assert VIEWED_INTERVAL_SECONDS < alone < 30 < interval_seconds(registry, chat, now=1000)
    chat.viewed_at = 999
    assert interval_seconds(registry, chat, now=1000) == VIEWED_INTERVAL_SECONDS


def test_events_are_bounded_and_repeats_are_counted():
    registry = registry_with()
    for index in (*range(200), 199, 199):
        registry.event("team", "chat", "WorkerLost", f"worker {index}", warning=True)
    events = document(registry, f"/api/cluster?{CHAT}")["cluster"]["events"]
    assert (len(events), events[0]["message"], events[0]["count"]) == (50, "worker 199", 3)


def test_a_failed_reconciliation_is_timed_counted_and_raised():
    registry = ClusterRegistry()
    with registry.metrics.reconciling():
        pass
    with pytest.raises(KeyError), registry.metrics.reconciling():
        raise KeyError
    found = samples(registry)
    assert (found["reconcile_seconds_count",], found["reconcile_errors_total",]) == (2, 1)


def test_reasons_are_bounded_and_a_deleted_cluster_leaves_no_series():
    registry = registry_with()
    for reason in ("RankLost", "free text", *(f"Reason{index}" for index in range(500))):
        registry.metrics.replaced("team", "chat", "decode", reason)
    found = samples(registry)
    reasons = {key[3] for key in found if key[0] == "replacements_total"}
    assert {"RankLost", "Other"} < reasons
    assert len(reasons) <= 33
    assert found["desired_workers", "team", "chat", "decode"] == 3
    assert found["ready_workers", "team", "chat", "decode"] == 2
    registry.forget("team", "chat")
    assert not [key for key in samples(registry) if "chat" in key]
    assert document(registry, f"/api/cluster?{CHAT}")["cluster"] is None
