"""The operator's own client against a scripted API server on loopback, which fails on cue."""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from pd_operator.api.manifest import parse_spec
from pd_operator.api.status import PDClusterStatus
from pd_operator.kube import kinds
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.client import ApiError, connect
from pd_operator.kube.creator import Creator
from pd_operator.kube.store import Store
from pd_operator.kube.watch import Watcher
from pd_operator.kube.writer import Writer
from pd_operator.plan.actions import CreateWorker
from pd_operator.plan.blueprint import Blueprint
from tests.support.world import World

CLUSTER = {
    "metadata": {
        "namespace": "team",
        "name": "chat",
        "uid": "1",
        "generation": 1,
        "resourceVersion": "1",
    }
}


@pytest.fixture
def serving(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))

    @asynccontextmanager
    async def serve(handler, user=None):
        async with RawTestServer(handler) as server, asyncio.timeout(60):
            kubeconfig = {
                "clusters": [{"name": "a", "cluster": {"server": str(server.make_url(""))}}],
                "users": [{"name": "a", "user": user or {}}],
                "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
                "current-context": "a",
            }
            (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
            async with connect() as client:
                yield client

    return serve


def failure(status, reason, message):
    return web.json_response({"reason": reason, "message": message}, status=status)


def worker(number, **spec):
    pool = {"tensorParallel": 2, "podsPerReplica": 2}
    spec = parse_spec({"model": {"name": "m"}, "decode": pool, **spec})
    return CreateWorker(f"w{number}", f"i{number}", Blueprint.of(spec, "decode", PDClusterStatus()))


class PodApi:
    """The second creation meets `fault`. It serves the kinds in `extras` besides."""

    def __init__(self, fault=None, extras=()):
        self.fault, self.extras, self.pods, self.times = fault, extras, {}, []

    async def handle(self, request):
        if request.path == "/apis":
            versions = ((kind.group, {"groupVersion": kind.api_version}) for kind in self.extras)
            return web.json_response(
                {"groups": [{"name": n, "versions": [v]} for n, v in versions]}
            )
        if request.method == "GET":
            resources = [{"name": kind.plural} for kind in self.extras]
            return web.json_response(CLUSTER | {"resources": resources})
        pod, _ = await request.json(), self.times.append(time.monotonic())
        name = pod["metadata"]["name"]
        if name in self.pods:
            return failure(409, "AlreadyExists", f"{name} exists")
        pod["metadata"] |= {"uid": name, "resourceVersion": "2"}
        if self.fault and len(self.times) == 2:
            response = self.fault()
            if response.status == 504:
                self.pods[name] = pod
            return response
        self.pods[name] = pod
        return web.json_response(pod)


async def create(client, *workers):
    """Returns the creator, and the causes that it gave meanwhile."""
    woken, causes = asyncio.Event(), set()
    creator = Creator(client, Owner.of(CLUSTER), woken.set)
    for each in workers:
        creator.add(each, "key", ())
    while True:
        woken.clear()
        await creator.create(Writer(client, Store(lambda key: None), CLUSTER, lambda: True))
        causes |= set(creator.retries.values())
        if not creator.retries:
            return creator, causes
        await woken.wait()


@pytest.mark.parametrize(
    ("fault", "cause", "seconds"),
    [
        (lambda: failure(409, "Conflict", "the quota changed"), "the quota changed", 0),
        (lambda: failure(500, "InternalError", "the webhook is down"), "the webhook is down", 0),
        (lambda: web.Response(status=504, text="<html>"), "HTTP 504", 0),
        (lambda: web.Response(status=429, text="Later.", headers={"Retry-After": "1"}), "429", 1),
    ],
    ids=["conflict", "error", "took effect", "throttled"],
)
def test_a_creation_that_fails_once_is_repeated_and_holds_no_other_up(
    serving, fault, cause, seconds
):
    api, workers = PodApi(fault), [worker(0), worker(1)]

    async def run():
        async with serving(api.handle) as client:
            return await create(client, *workers)

    creator, (said,) = asyncio.run(run())
    assert set(api.pods) == {name for each in workers for name in each.pod_names}
    assert cause in said and not creator.refusals
    assert len(api.times) == 5 and api.times[2] - api.times[1] >= seconds


@pytest.mark.parametrize(
    ("has_quota", "resources", "calls"),
    [(False, {}, 3), (True, {}, 2), (False, {"requests": {"cpu": "1", "memory": "1Gi"}}, 1)],
    ids=["a LimitRange", "and a quota", "the user's own requests"],
)
def test_a_pod_whose_default_requests_are_refused_is_tried_without_them(
    serving, has_quota, resources, calls
):
    api, asked = PodApi(), []

    async def handle(request):
        if request.method == "POST":
            asked.append((await request.json())["spec"]["containers"][0].get("resources"))
            if asked[-1]:
                return failure(403, "Forbidden", "minimum memory usage per Container is 2Gi")
            if has_quota:
                return failure(403, "Forbidden", "must specify requests.memory")
        return await api.handle(request)

    pool = {"tensorParallel": 2, "podsPerReplica": 2, "device": "Cpu", "resources": resources}

    async def run():
        async with serving(handle) as client:
            return await create(client, worker(0, decode=pool))

    creator, _ = asyncio.run(run())
    assert len(asked) == calls
    if has_quota or resources:
        assert not api.pods and "minimum memory" in creator.refusals["i0"]
        assert ("must specify" in creator.refusals["i0"]) == has_quota
    else:
        assert len(api.pods) == 2 and not creator.refusals


def test_status_gives_the_cause_while_a_creation_is_repeated_and_when_it_is_given_up():
    world = World({"prefill": {"replicas": 0}})
    (creation,) = world.decide()
    world.retries = {creation.incarnation: "the webhook is down"}
    for seconds, state in (1, "Creating"), (30, "Failed"):
        world.run(seconds, step=seconds)
        assert [worker.state for worker in world.status.decode.workers] == [state]
        assert "the webhook is down" in world.status.condition("Degraded").message


@pytest.mark.parametrize(("extras", "group"), [((), 65532), ([kinds.OPENSHIFT_CONSTRAINTS], None)])
def test_openshift_is_left_to_choose_the_group_of_the_cache(serving, extras, group):
    api = PodApi(extras=extras)

    async def run():
        async with serving(api.handle) as client:
            await create(client, worker(0, model={"name": "m", "cacheClaimName": "downloads"}))

    asyncio.run(run())
    assert {pod["spec"]["securityContext"].get("fsGroup") for pod in api.pods.values()} == {group}


def test_an_expired_credential_is_fetched_again_once_for_all_waiting_calls(serving, tmp_path):
    version, runs = "client.authentication.k8s.io/v1", tmp_path / "runs"
    plugin = (
        f"import json; runs = open({str(runs)!r}, 'a'); runs.write('.'); "
        f"print(json.dumps(dict(apiVersion={version!r}, kind='ExecCredential', "
        "status=dict(token=str(runs.tell())))))"
    )
    user = {"exec": {"apiVersion": version, "command": sys.executable, "args": ["-Sc", plugin]}}

    async def handle(request):
        if request.headers["Authorization"] == "Bearer 1":
            return failure(401, "Unauthorized", "Unauthorized")
        return web.json_response(CLUSTER)

    async def run():
        async with serving(handle, user) as client:
            return await asyncio.gather(*(client.get(kinds.CLUSTER, "a", "b") for _ in range(3)))

    assert asyncio.run(run()) == [CLUSTER] * 3 and runs.read_text() == ".."


def listing(version, *items):
    return web.json_response({"metadata": {"resourceVersion": str(version)}, "items": items})


def test_a_forbidden_namespace_stops_no_other_and_is_served_again_when_it_returns(serving):
    forbidden, store = {"a"}, Store(lambda key: None)

    async def handle(request):
        *_, namespace, plural = request.path.split("/")
        if namespace in forbidden:
            return failure(403, "Forbidden", "no Role")
        cluster = {"metadata": CLUSTER["metadata"] | {"namespace": namespace, "uid": namespace}}
        return listing(1, cluster) if plural == "pdclusters" else listing(1)

    async def run():
        async with serving(handle) as client:
            watcher = Watcher(client, store, ["a", "b"], print)

            async def served():
                await watcher.list_all()
                return sorted(body["metadata"]["uid"] for body in store.everywhere(kinds.CLUSTER))

            assert (await served(), watcher.forbidden) == (["b"], {"a"})
            forbidden.clear()
            assert (await served(), watcher.forbidden) == (["a", "b"], set())
            forbidden.update("ab")
            with pytest.raises(ApiError, match="no Role"):
                await served()

    asyncio.run(run())


def test_after_etcd_is_restored_the_store_goes_back_with_it(serving, caplog):
    def pod(uid, version):
        labels = {"pdcluster.dev/cluster": "chat"}
        own = {"name": uid, "uid": uid, "resourceVersion": str(version), "labels": labels}
        return {"metadata": {"namespace": "team", **own}}

    backup = 20, pod("edited", 10), pod("deleted", 11)
    later = 90, pod("edited", 80), pod("created", 81)
    store, etcd = Store(lambda key: None), []

    async def handle(request):
        return listing(*etcd) if request.path.endswith("/pods") else listing(etcd[0])

    async def run():
        async with serving(handle) as client:
            watcher = Watcher(client, store, [], print)
            for etcd[:] in backup, later, backup:
                await watcher.list_all()
                assert store.all(("team", "chat"), kinds.POD) == etcd[1:]

    asyncio.run(run())
    assert caplog.text.count("was etcd restored?") == 1
