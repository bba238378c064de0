"""How the commands find a fleet, and what they say when they cannot. e2e/ runs them on real fleets."""

import json
import socket
from urllib.request import urlopen

import pytest
import typer
from typer.testing import CliRunner

from pd_admin.timeline import TimelineView, meant_by
from pd_operator.cli.rollout import rollout
from pd_operator.cli.status import status
from pd_operator.cli.trace import trace
from pd_operator.cli.tunnel import Tunnel
from tests.support.canned import canned
from tests.support.loaded_world import LoadedWorld
from tests.support.world import World

CHAT = "/apis/pdcluster.dev/v1alpha1/namespaces/team/pdclusters/chat"
PODS = "/api/v1/namespaces/team/pods"


def run(*words):
    app = typer.Typer()
    app.command()(status)
    app.command()(trace)
    app.command()(rollout)
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def refusal(*words):
    result = run(*words)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    def write(server):
        path = tmp_path / "kubeconfig"
        contexts = [
            {"name": name, "context": {"cluster": "c", "namespace": name}}
            for name in ("team", "other")
        ]
        clusters = [{"name": "c", "cluster": {"server": server}}]
        config = {
            "current-context": "team",
            "contexts": contexts,
            "clusters": clusters,
            "users": [],
        }
        path.write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(path))

    return write


@pytest.mark.parametrize("command", [("status",), ("status", "--watch"), ("trace", "id")])
def test_without_a_fleet_it_says_where_it_looked(command, closed_port):
    line = refusal(*command, "--admin-port", closed_port)
    assert f"no fleet answers at http://127.0.0.1:{closed_port} (Connection refused)" in line


@pytest.mark.parametrize("answer", [(404, "no"), "<html>", [], {"workers": 3}])
def test_some_other_server_is_not_taken_for_a_fleet(answer):
    with canned({"/admin/fleet": answer}) as server:
        assert "is not a fleet's admin port" in refusal("status", "--admin-port", server.port)


def test_names_reach_the_terminal_as_text():
    worker = {"name": "[red]w\x1b[2J", "incarnation": "i", "role": "decode", "state": "Starting"}
    with canned({"/admin/fleet": {"cluster": "[/]", "workers": [worker]}}) as server:
        text = run("status", "--admin-port", server.port).stdout
    assert text.startswith("[/]  Starting")
    assert "[red]w\\x1b[2J" in text


WARNED = {
    "name": "chat-decode-0",
    "incarnation": "i",
    "state": "Ready",
    "kernels": "torch",
    "warnings": [{"reason": "KernelFallback", "message": "[red]rotary\x1b[2J differs"}],
}


def assert_shows_the_warning(text):
    message = "[red]rotary\\x1b[2J differs"
    lines = text.splitlines()
    assert lines[0].endswith(f"chat  Degraded  KernelFallback: chat-decode-0: {message}")
    (row,) = (line.split() for line in lines if line.startswith("chat-decode-0 "))
    assert (row[1], row[-1]) == ("Ready", "torch")
    assert lines[-1] == f"chat-decode-0: KernelFallback: {message}"


def test_status_shows_a_local_workers_kernels_and_warnings_as_text():
    fleet = {"cluster": "chat", "canServe": True, "workers": [WARNED | {"role": "decode"}]}
    with canned({"/admin/fleet": fleet}) as server:
        assert_shows_the_warning(run("status", "--admin-port", server.port).stdout)
        report = json.loads(run("status", "--admin-port", server.port, "-o", "json").stdout)
    assert report["health"]["reason"] == "KernelFallback"
    assert report["workers"][0]["warnings"] == WARNED["warnings"]


def test_status_shows_the_kernels_and_warnings_that_the_operator_recorded(kubeconfig):
    world = World().settle()
    (engine,) = world.serving("decode")
    engine.kernels, engine.warnings = WARNED["kernels"], WARNED["warnings"]
    world.run(1)
    with canned({CHAT: {"status": world.status.to_json()}, PODS: {"items": []}}) as server:
        kubeconfig(server.url)
        lines = run("status", "chat").stdout.splitlines()
    assert lines[0].startswith("team/chat  Unavailable  CoordinatorSilent")
    (row,) = (line.split() for line in lines if line.startswith("chat-decode-0 "))
    assert (row[1], row[-1]) == ("Unknown", "torch")
    assert lines[-1] == "chat-decode-0: KernelFallback: [red]rotary\\x1b[2J differs"


def test_status_shows_the_autoscalers_decisions(kubeconfig):
    world = LoadedWorld({"mode": "Recommend"})
    world.offer(20, 120, refused_share=0.25)
    cluster = {"spec": world.raw, "status": world.status.to_json()}
    with canned({CHAT: cluster, PODS: {"items": []}}) as server:
        kubeconfig(server.url)
        text = run("status", "chat").stdout
    assert "75% of recent requests got a first token within 2 s" in text
    assert f"Autoscaler recommends 3 decode: {world.decision('decode').reason}" in text


def test_status_still_shows_a_local_fleet_whose_dashboard_does_not_answer(closed_port):
    fleet = {"cluster": "chat", "dashboardPort": closed_port, "workers": []}
    with canned({"/admin/fleet": fleet}) as server:
        text = run("status", "--admin-port", server.port).stdout
    assert f"the dashboard on port {closed_port}" in text and "No workers yet" in text


@pytest.mark.parametrize(
    "words",
    [(), ("",), ("a", "b", "c"), ("a", "b", "--slowest", 1), ("--slowest", 1, "--failed", 1)],
)
def test_trace_needs_an_id_or_slowest(words, closed_port):
    assert run("trace", *words, "--admin-port", closed_port).exit_code == 2


def test_a_namespace_without_a_name_is_refused(closed_port):
    assert "need a PDCluster's name" in refusal(
        "trace", "id", "-n", "team", "--admin-port", closed_port
    )


@pytest.mark.parametrize(
    ("program", "flags"), [("kubectl-pdcluster", ()), ("pdcluster", ("-n", "team"))]
)
def test_status_with_no_name_lists_the_pdclusters(program, flags, kubeconfig, monkeypatch):
    monkeypatch.setattr("sys.argv", [f"/usr/bin/{program}"])
    world = World().settle()
    items = [{"metadata": {"namespace": "team", "name": name}} for name in ("chat", "deleted")]
    answers = {
        CHAT.removesuffix("/chat"): {"items": items},
        CHAT: {"spec": world.raw, "status": world.status.to_json()},
        CHAT.replace("/chat", "/deleted"): (404, {"message": 'pdclusters "deleted" not found'}),
        PODS: (403, {"message": "may not list pods"}),
    }
    with canned(answers) as server:
        kubeconfig(server.url)
        heading, row = (line.split() for line in run("status", *flags).stdout.splitlines())
    assert (heading[:2], row[:2]) == (["NAME", "HEALTH"], ["chat", "Unknown"])


@pytest.mark.parametrize(
    ("change", "flags", "code", "words"),
    [
        ({}, (), 0, "chat has rolled out."),
        ({"model": {"name": "crashes"}}, ("--no-watch",), 0, "RollingOut: 0 of 1 prefill"),
        ({"model": {"name": "crashes"}}, ("--timeout", 0.01), 1, "had not rolled out after 0.01 s"),
        (
            {"model": {"name": "crashes"}, "rollout": {"progressDeadlineSeconds": 5}},
            (),
            1,
            "the rollout has failed (ProgressDeadlineExceeded)",
        ),
    ],
)
def test_rollout_status_says_how_it_ended(change, flags, code, words, kubeconfig):
    world = World().settle()
    world.edit(change)
    world.run(20)
    body = {"metadata": {"generation": world.stored.generation}, "status": world.status.to_json()}
    with canned({CHAT: body}) as server:
        kubeconfig(server.url)
        result = run("rollout", "status", "chat", *flags)
    assert (result.exit_code, words in result.output) == (code, True)


@pytest.mark.parametrize(
    ("action", "change", "cause"),
    [("undo", {}, "nothing to undo"), ("restart", {"rollout": {"paused": True}}, "are paused")],
)
def test_rollout_refuses_what_it_cannot_do(action, change, cause, kubeconfig):
    world = World(change).settle()
    with canned({CHAT: {"spec": world.raw, "status": world.status.to_json()}}) as server:
        kubeconfig(server.url)
        assert cause in refusal("rollout", action, "chat")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "no kubeconfig at"), ("a: [", "cannot use"), ("- 1", "cannot use")],
)
def test_a_bad_kubeconfig_is_named(content, cause, tmp_path):
    path = tmp_path / "config"
    if content:
        path.write_text(content)
    line = refusal("status", "chat", "--kubeconfig", path)
    assert cause in line
    assert str(path) in line


def test_an_api_server_that_is_down_is_named(kubeconfig, closed_port):
    kubeconfig(f"http://127.0.0.1:{closed_port}")
    assert f"API at http://127.0.0.1:{closed_port} does not answer" in refusal("status", "chat")
    assert "cannot use the kubeconfig" in refusal("status", "chat", "--context", "absent")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, {"message": 'pdclusters "chat" not found'}), "no PDCluster chat in namespace team"),
        ((404, "404 page not found"), "has no PDCluster CRD"),
        ((403, {"message": "user may not get it"}), "refused: user may not get it"),
    ],
)
def test_the_api_servers_refusals_are_explained(answer, cause, kubeconfig):
    with canned({CHAT: answer}) as server:
        kubeconfig(server.url)
        assert cause in refusal("status", "chat")


@pytest.mark.parametrize(
    ("flags", "namespace"),
    [((), "team"), (("--context", "other"), "other"), (("--context", "other", "-n", "x"), "x")],
)
def test_the_namespace_is_chosen_as_kubectl_does(flags, namespace, kubeconfig):
    with canned({}) as server:
        kubeconfig(server.url)
        refusal("status", "chat", *flags)
    assert f"/namespaces/{namespace}/" in server.asked[0]


def test_with_no_coordinator_up_status_still_tells_what_the_operator_knows(kubeconfig):
    condition = {
        "type": "Degraded",
        "status": "True",
        "reason": "Unschedulable",
        "message": "no GPU",
    }
    resource = {"status": {"conditions": [condition | {"lastTransitionTime": 0}]}}
    with canned({CHAT: resource, PODS: {"items": []}}) as server:
        kubeconfig(server.url)
        text = run("status", "chat").stdout
        assert "has no coordinator up" in refusal("trace", "chat", "--slowest", 1)
    assert text.startswith("team/chat  Unavailable  Unschedulable: no GPU")
    assert "has no coordinator up" in text


def test_a_port_forward_that_is_refused_is_not_taken_for_an_outage(kubeconfig):
    resource = {"status": World().settle().status.to_json()}
    running = {"conditions": [{"type": "Ready", "status": "True"}]}
    pods = {"items": [{"metadata": {"name": "coordinator"}, "status": running}]}
    forward = f"{PODS}/coordinator/portforward"
    with canned({CHAT: resource, PODS: pods, forward: (400, "no WebSockets")}) as server:
        kubeconfig(server.url)
        text = run("status", "chat").stdout
    assert text.startswith("team/chat  Unknown") and "400" in text


def timeline(name, code, at=0, **more):
    return {"id": name, "code": code, "startedAt": at, "seconds": 1, **more}


def test_trace_finds_a_quick_failure_on_a_coordinator_of_the_first_release():
    slow = [timeline(f"slow-{number}", "ok") for number in range(10)]
    answers = {
        "/admin/fleet": {"cluster": "chat", "workers": []},
        "/admin/requests": slow,
        "/admin/requests?slowest=2000": [*slow, timeline("quick", "worker_lost")],
    }
    with canned(answers) as server:
        shown = run("trace", "--failed", 3, "--admin-port", server.port).stdout
    assert shown.startswith("quick  worker_lost") and "slow" not in shown


def test_of_two_coordinators_answers_our_own_id_goes_before_a_callers():
    ours, theirs = timeline("a", "worker_lost"), timeline("b", "ok", at=5, callerId="a")
    views = list(map(TimelineView.model_validate, [ours, theirs]))
    assert [meant_by(name, views).id for name in ("a", "cmpl-a", "other")] == ["a", "a", "b"]


def test_a_tunnel_carries_each_connection_and_remembers_why_it_could_not():
    body = "x" * 1_000_000
    with canned({"/": body}) as server:
        tunnel = Tunnel(lambda: socket.create_connection(("127.0.0.1", server.port)))
        for _ in range(2):
            with urlopen(tunnel.url) as response:
                assert response.read().decode() == body
    with pytest.raises(OSError):
        urlopen(tunnel.url)
    assert "refused" in tunnel.last_error
    tunnel.close()
