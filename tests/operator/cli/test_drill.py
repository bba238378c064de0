"""The drill on a real fleet; and, through a proxy that lies, on one that breaks its promises."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest
import typer
from aiohttp import web
from typer.testing import CliRunner

from pd_operator.cli.drill import drill
from tests.support.scripted_server import piece, serving
from tests.support.up import PDCLUSTER, Up

pytestmark = pytest.mark.timers


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("drill"), env={"UCX_TLS": "tcp"}) as up:
        yield up


def ports(api_url, admin_url):
    return ["--port", str(urlsplit(api_url).port), "--admin-port", str(urlsplit(admin_url).port)]


def run(*arguments):
    app = typer.Typer()
    app.command()(drill)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def drill_through(up, *options, stream=None, fleet=None, scores=True):
    """`stream` rewrites each streamed answer, and `fleet` edits each `/admin/fleet`.

    Without `scores` it refuses the prompt's logprobs, as vLLM workers do.
    """
    served = []

    async def proxy(request):
        url = (up.admin_url if request.path.startswith("/admin") else up.url) + request.path
        body = await request.json() if request.can_read_body else None
        if body and body.get("echo") and not scores:
            return web.json_response({"error": {"message": "no echo"}}, status=400)
        async with aiohttp.request(request.method, url, json=body) as reply:
            data = await reply.read()
        if body and body.get("stream"):
            served.append(body)
            data = await stream(data) if stream else data
        elif fleet and request.path == "/admin/fleet":
            document = json.loads(data)
            fleet(document, served)
            data = json.dumps(document)
        headers = {"x-request-id": reply.headers.get("x-request-id", "")}
        return web.Response(status=reply.status, body=data, headers=headers)

    with serving(proxy) as url:
        return run(*ports(url, url), *(options or ["--fault", "none"]))


async def swap_the_last_token(data):
    *_, last = re.finditer(rb'"token_ids": ?\[(\d+)\]', data)
    return data[: last.start(1)] + str(int(last[1]) ^ 1).encode() + data[last.end(1) :]


@pytest.mark.parametrize("scores", [True, False])
def test_an_honest_proxy_changes_nothing(up, scores):
    result = drill_through(up, scores=scores)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("scores", [True, False])
def test_another_token_within_the_tolerance_is_not_wrong(up, scores):
    options = "--fault", "none", "--tolerance", "90"
    result = drill_through(up, *options, stream=swap_the_last_token, scores=scores)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("scores", [True, False])
def test_one_wrong_token_fails_the_drill_before_any_harm(up, scores):
    before = up.workers()
    result = drill_through(
        up, "--fault", "kill", "--tolerance", "1e-3", stream=swap_the_last_token, scores=scores
    )
    assert result.exit_code == 1
    assert re.search(r"a wrong answer: .*token 48 is .* nats less likely", result.stderr)
    assert [worker["pid"] for worker in up.workers()] == [worker["pid"] for worker in before]


def test_a_hang_fails_the_drill(up):
    async def never(_):
        await asyncio.Event().wait()

    result = drill_through(
        up, "--fault", "none", "--patience-seconds", "2", "-c", "1", stream=never
    )
    assert result.exit_code == 1
    assert "ended in hang" in result.stderr


def test_a_second_ending_fails_the_drill(up):
    async def twice(data):
        return data + piece("", "length")

    result = drill_through(up, stream=twice)
    assert result.exit_code == 1
    assert "ended in second_ending" in result.stderr


def test_blocks_that_stay_held_or_quarantined_fail_the_drill(up):
    def leak(document, served):
        if served:
            counts = {"total": 8, "free": 4, "cached": 1}
            document["workers"][0]["blocks"] = counts | {"held": 0, "quarantined": 3}
            document["workers"][0]["hostBlocks"] = counts | {"held": 3, "quarantined": 0}

    result = drill_through(up, "--fault", "none", "--patience-seconds", "2", "-c", "1", fleet=leak)
    assert result.exit_code == 1
    assert "6 blocks and 0 routes leaked" in result.stderr


def test_a_fleet_whose_pids_are_not_its_own_here_is_refused(up):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:

        def elsewhere(document, _):
            document["workers"][-1]["rankPids"] = [stranger.pid]

        result = drill_through(up, "--fault", "kill", fleet=elsewhere)
        assert stranger.poll() is None
    assert result.exit_code == 1
    assert f"pid {stranger.pid} is not one of its processes" in result.stderr
    assert "[1/" not in result.stderr


def test_a_fleet_that_does_not_get_the_load_is_not_harmed(up, tmp_path):
    with Up(tmp_path, env={"UCX_TLS": "tcp"}) as other:
        before = [worker["pid"] for worker in other.workers()]
        result = run(*ports(up.url, other.admin_url), "--role", "decode", "--fault", "kill")
        assert [worker["pid"] for worker in other.workers()] == before
    assert result.exit_code == 1
    assert "--port and --admin-port" in result.stderr


def test_a_drill_with_nobody_to_harm_does_not_pass(up):
    def without_prefill(document, _):
        document["workers"] = [w for w in document["workers"] if w["role"] != "prefill"]

    result = drill_through(up, "--role", "prefill", fleet=without_prefill)
    assert result.exit_code == 1
    assert "no prefill worker is ready" in result.stderr


def test_a_fleet_that_neither_notices_nor_recovers_fails_the_drill(up):
    noticed = []

    def blind_and_broken(document, _):
        workers = document["workers"]
        noticed.extend(worker for worker in workers if worker["state"] == "Lost")
        if noticed:
            document["workers"] = [w | {"state": "Ready"} for w in workers if w["role"] == "decode"]

    harm = "--role", "decode", "--fault", "freeze", "--freeze-seconds", "0"
    limits = "--patience-seconds", "6", "--recover-seconds", "1"
    result = drill_through(up, *harm, *limits, fleet=blind_and_broken)
    assert result.exit_code == 1
    assert "decode-0 still counted as ready after 6 s" in result.stderr
    assert "the fleet was not whole again within 1 s" in result.stderr
    [row] = [line for line in result.stdout.splitlines() if "freeze" in line]
    assert row.split()[-4:] == ["-", "-", "0", "-"]  # its answers were not judged


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT] * 1000], ids=["term", "int"])
def test_a_drill_that_is_stopped_prints_its_table_once_and_leaves_nothing_frozen(up, signals):
    harm = "--role", "prefill", "--fault", "freeze", "--freeze-seconds", "60", "-c", "1"
    command = [PDCLUSTER, "drill", *ports(up.url, up.admin_url), *harm]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    def frozen():
        return psutil.STATUS_STOPPED in {process.status() for process in up.descendants()}

    with subprocess.Popen(command, text=True, **pipes) as stopped:
        up.wait_until(frozen, "the freeze")
        for number in signals:
            stopped.send_signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                stopped.wait(0.001)
        table, errors = stopped.communicate()
    assert stopped.returncode in (128 + signals[0], -signal.SIGINT)
    assert table.count("no fault") == 1
    assert "Traceback" not in errors
    up.wait_until(lambda: not frozen() and len(up.workers()) == 2, "the thaw")


def test_each_role_is_killed_and_frozen_and_the_fleet_comes_back(up):
    before = {worker["incarnation"] for worker in up.workers()}, up.fleet()["pid"]
    command = [PDCLUSTER, "drill", *ports(up.url, up.admin_url), "--freeze-seconds", "1"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    harms = re.findall(
        r"^ *(kill|freeze) .*?(prefill|decode|coordinator)", done.stdout, re.MULTILINE
    )
    roles = "prefill", "decode", "coordinator"
    assert harms == [(fault, role) for role in roles for fault in ("kill", "freeze")]
    assert "worker_lost" in done.stdout
    assert before[0].isdisjoint(worker["incarnation"] for worker in up.workers())
    assert before[1] != up.fleet()["pid"]
    assert psutil.STATUS_STOPPED not in {process.status() for process in up.descendants()}
