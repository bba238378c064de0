"""What the person on call is told, in Chromium and by the CLI, as one real fleet goes through trouble.

The tests run in order, from the fleet's start to its Ctrl-C.
"""

import json
import os
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect

from e2e.local.traffic import complete, traffic
from e2e.support.browser import chart, opened
from tests.support.fleet_client import Call
from tests.support.fleet_waiting import until
from tests.support.up import PDCLUSTER, Up
from tests.support.vllm import frozen, send_signal

PEER_SECONDS, SLOW_SECONDS = 6, 2.2
HOLD_RANK_1 = """
import os, sys, time
while sys.orig_argv[2:4] == ["pd_engine.rank.main", "1"] and os.path.exists(__file__ + ".hold"):
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("on-call")
    (folder / "sitecustomize.py").write_text(HOLD_RANK_1)
    (folder / "sitecustomize.py.hold").touch()
    spec = {"prefill": {"tensorParallel": 2}, "timeouts": {"peerSeconds": PEER_SECONDS}}
    with Up(
        folder,
        spec,
        env={"PYTHONPATH": f"{folder}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"},
        wait=False,
    ) as up:
        yield up


@pytest.fixture
def page(browser, up):
    with opened(browser, up.dashboard_url) as page:
        page.goto(f"{up.dashboard_url}/#/?name=chat")
        yield page


def run(up, *words):
    port = up.admin_url.rpartition(":")[2]
    done = subprocess.run([PDCLUSTER, *words, "--admin-port", port], capture_output=True, text=True)
    return done.stdout + done.stderr


def assert_all_say(up, page, state, headline):
    """The badge, the headline, the list of clusters and the CLI."""
    expect(page.locator(".title .verdict")).to_have_text(state)
    expect(page.locator(".sentence")).to_contain_text(headline)
    tones = {"Ready": "good", "Degraded": "bad", "Unavailable": "bad"}
    expect(page.locator(".callout")).to_have_attribute("data-tone", tones.get(state, "busy"))
    assert json.loads(run(up, "status", "-o", "json"))["health"]["state"] == state
    page.get_by_role("link", name="All clusters").click()
    expect(page.locator(".clusters .verdict")).to_have_text(state)
    page.go_back()


def stream(up):
    body = {"prompt": "Once", "max_tokens": 3000, "ignore_eos": True, "return_token_ids": True}
    return Call(httpx.URL(up.url).port, {"model": "chat", "stream": True, **body}).wait_for_tokens(
        2
    )


def seconds(text):
    number, unit = text.split()
    return float(number) / {"s": 1, "ms": 1000}[unit]


def test_a_normal_start_is_starting_and_each_worker_says_how_far_it_is(up, page):
    expect(page.locator('[data-role="prefill"] .starting')).to_have_text(
        "waiting for its ranks, 50%"
    )
    assert_all_say(up, page, "Starting", "It is starting")
    assert "chat-prefill-0: waiting for its ranks, 50%" in run(up, "status")
    expect(page.locator(".worker")).to_have_count(2)
    assert page.locator('main [data-tone="bad"]').count() == 0
    up.file.with_name("sitecustomize.py.hold").unlink()
    assert_all_say(up, page, "Ready", "Nothing limits the fleet")


@pytest.fixture(scope="module")
def slow_request(up):
    """The fleet's only request so far. Its prefill lasts a little over a bound of the wide buckets."""
    (prefill,) = up.workers("prefill")
    with ThreadPoolExecutor() as threads:
        with frozen(prefill["rankPids"]):
            answer = threads.submit(complete, up.url, "zebra", 4, **{"x-request-id": "<u>a/b"})
            until(lambda: up.workers("prefill")[0]["blocks"]["held"])
            time.sleep(SLOW_SECONDS)
        return json.loads(run(up, "trace", answer.result().headers["x-request-id"], "-o", "json"))


def test_the_first_token_p95_is_within_a_tenth_and_not_above_the_slowest(page, slow_request):
    (slowest,) = (e["seconds"] for e in slow_request["events"] if e["event"] == "first_token")
    reading = chart(page, "Time to first token").locator(".key.dashed b")
    expect(reading).not_to_have_text("–")
    assert slowest / 1.1 < seconds(reading.inner_text()) <= slowest


def test_one_request_on_an_idle_fleet_gets_no_advice(page, slow_request):
    expect(page.locator(".sentence")).to_contain_text("Nothing limits the fleet")
    assert "grow" not in page.locator(".head").inner_text()


def test_a_trace_names_its_phases_with_totals_and_is_found_by_the_callers_id(
    up, page, slow_request
):
    page.get_by_label("Request id").fill("<u>a/b")
    page.keyboard.press("Enter")
    expect(page.locator(".timeline li strong")).to_have_text(
        ["queue", "prefill", "handoff", "decode"]
    )
    shown = [seconds(text) for text in page.locator(".totals b").all_inner_texts()]
    assert shown[1] >= SLOW_SECONDS and sum(shown) == pytest.approx(
        slow_request["seconds"], rel=0.05
    )
    expect(page.locator(".timeline")).to_contain_text("Caller's id <u>a/b")
    assert re.search(
        r"^queue .*, prefill \d\.\d+ s, handoff .*, decode ", run(up, "trace", "<u>a/b"), re.M
    )


def test_a_failed_request_is_listed_with_its_trace_and_not_counted_as_answered(up, page):
    (decode,), call = up.workers("decode"), stream(up)
    send_signal([decode["pid"]], signal.SIGKILL)
    request_id = call.result().request_id
    entry = page.locator(".failed li")
    expect(entry).to_have_text(re.compile(rf"^{request_id}\d\d:\d\d:\d\d.*worker_lost$"))
    answered, failed = chart(page, "Requests").locator(".key b").all()
    expect(failed).not_to_have_text(re.compile("^(–|0/s)$"))
    points = httpx.get(f"{up.dashboard_url}/api/cluster?name=chat").json()["cluster"]["points"]
    point = next(point for point in points if point["errors"])
    assert point["answered"] == pytest.approx(point["requests"] - point["errors"]["worker_lost"])
    expect(answered).to_be_visible()
    entry.locator("a").click()
    expect(page.locator('.timeline li[data-tone="bad"]')).to_contain_text("chat-decode-0 was lost")
    assert run(up, "trace", "--failed", "5").startswith(f"{request_id}  worker_lost")
    expect(page.locator(".title .verdict")).to_have_text("Ready")


def test_a_finger_reads_the_charts_and_stacked_bands_have_only_their_own_colour(browser, up):
    phone = {"has_touch": True, "is_mobile": True, "viewport": {"width": 390, "height": 800}}
    with opened(browser, up.dashboard_url, **phone) as page, traffic(up.url, clients=1):
        figure = chart(page, "Time to first token")
        expect(figure.locator(".key.prefill b")).not_to_have_text("–")
        figure.locator("svg").tap()
        expect(page.locator(".caption")).to_contain_text("At ")
        with page.expect_response(re.compile(r"/api/cluster\?")):
            pass
        assert "At " in page.locator(".caption").inner_text()
        assert figure.locator("line.cursor").count() == 1
        strokes = "paths => paths.map(path => getComputedStyle(path).stroke)"
        assert figure.locator("g.stack path").evaluate_all(strokes) == ["none", "none"]
        page.locator("h1").tap()
        expect(page.locator(".caption")).to_contain_text("The last")


def test_the_focus_follows_enter_to_a_request_and_back(page):
    link = page.locator(".failed a").first
    link.press("Enter")
    expect(page.locator(".timeline")).to_be_visible()
    expect(page.get_by_role("region", name="Requests found")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(link).to_be_focused()


def test_nothing_is_ready_while_the_coordinator_is_frozen_and_its_workers_then_rejoin(up, page):
    expect(page.locator(".slowest li")).to_have_count(5)
    with frozen([up.fleet()["pid"]]):
        thawed_at = time.monotonic() + PEER_SECONDS + 1
        assert "has not answered for 5 s" in run(up, "status")
        expect(page.locator(".title .verdict")).to_have_text("Unavailable")
        expect(page.locator(".sentence")).to_contain_text("no coordinator answers")
        expect(page.locator(".requests .silent")).to_contain_text("No coordinator answers")
        assert page.locator(".slowest li").count() == 5
        assert "Ready" not in page.locator(".badge").all_inner_texts()
        time.sleep(max(0, thawed_at - time.monotonic()))
    expect(page.locator(".worker .note strong")).to_have_text(["Rejoined"] * 2)
    assert "chat-prefill-0: Rejoined" in run(up, "status")
    expect(page.locator(".title .verdict")).to_have_text("Ready")


def test_a_failing_rollout_is_red_and_names_the_model_that_serves(up, page):
    serving = up.spec["model"]["name"]
    up.apply({"model": {"name": "/no/such/model"}}, wait=False)
    assert_all_say(up, page, "Degraded", "The rollout is failing")
    expect(page.locator('[data-fact="Model"] dd')).to_have_text(serving)
    expect(page.locator('[data-fact="Rolling out"] dd')).to_have_text("/no/such/model")
    up.apply({"model": {"name": serving}})


def test_a_rejected_manifest_is_shown_until_it_is_mended(up, page):
    good = up.file.read_text()
    up.file.write_text(good.replace("tensorParallel", "tensorParalel"))
    assert_all_say(up, page, "Degraded", "The latest spec was rejected")
    expect(page.locator(".cause")).to_contain_text("tensorParalel")
    up.file.write_text(good)
    expect(page.locator(".title .verdict")).to_have_text("Ready")


def test_after_ctrl_c_it_is_draining(up, page):
    expect(page.locator(".title .verdict")).to_have_text("Ready")
    with socket.create_connection(("127.0.0.1", httpx.URL(up.url).port)) as unfinished:
        unfinished.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"
        )
        until(
            lambda: '"code":null' in httpx.get(f"{up.admin_url}/admin/requests?slowest=9999").text
        )
        up.interrupt()
        assert_all_say(up, page, "Draining", "It takes no new requests")
        expect(page.locator(".events")).to_contain_text("Stopping")
        page.goto("about:blank")
    assert up.wait_for_exit() == 0
