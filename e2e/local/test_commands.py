"""`pdcluster status` and `pdcluster trace`, on a real local fleet."""

import json
import signal
import subprocess

from e2e.local.traffic import complete, traffic
from tests.support.up import PDCLUSTER


def command(up, *words):
    return [PDCLUSTER, *words, "--admin-port", up.admin_url.rpartition(":")[2]]


def run(up, *words, code=0):
    done = subprocess.run(command(up, *words), capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


def test_status_lists_the_workers(up):
    lines = [line.split() for line in run(up, "status").splitlines()]
    assert lines[0] == ["chat", "Ready"]
    assert [line[:3] for line in lines[-4:-2]] == [
        [worker["name"], "Ready", worker["revision"]] for worker in up.workers()
    ]
    report = json.loads(run(up, "status", "-o", "json"))
    assert (report["name"], report["health"]["state"]) == ("chat", "Ready")
    assert {w["pid"] for w in report["workers"]} == {w["pid"] for w in up.workers()}


def test_a_watch_follows_the_load_and_ends_quietly_on_ctrl_c(up):
    words = command(up, "status", "--watch", "-o", "json")
    with subprocess.Popen(
        words,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watch:
        try:
            reports = map(json.loads, watch.stdout)
            assert next(reports)["requests"]["active"] == 0
            with traffic(up.url, max_tokens=200):
                assert any(report["requests"]["active"] for report in reports)
        finally:
            watch.send_signal(signal.SIGINT)
        assert (watch.communicate()[1], watch.returncode) == (b"", 0)


def test_trace_follows_a_request_through_both_pools(up):
    request_id = complete(up.url, list(range(3, 43)), max_tokens=6).headers["x-request-id"]
    heading, _, _, *rows = run(up, "trace", request_id).splitlines()
    assert heading.split()[:2] == [request_id, "ok"]
    assert heading.endswith("40 tokens in, 6 out")
    by_phase = {row.split()[2]: row for row in rows if row}
    assert "chat-prefill-0" in by_phase["prefill"]
    assert "chat-decode-0" in by_phase["handoff"]
    assert json.loads(run(up, "trace", request_id, "-o", "json"))["id"] == request_id


def test_trace_lists_the_slowest_first(up):
    for max_tokens in (2, 50, 2):
        complete(up.url, "hello", max_tokens).raise_for_status()
    seconds = [
        each["seconds"] for each in json.loads(run(up, "trace", "--slowest", "2", "-o", "json"))
    ]
    assert len(seconds) == 2
    assert seconds[0] >= seconds[1] > 0


def test_an_unknown_request_is_one_line(up):
    assert run(up, "trace", "../fleet", code=1) == (
        "error: no request '../fleet': a coordinator keeps only its most recent requests\n"
    )
