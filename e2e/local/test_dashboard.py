"""The dashboard in Chromium, on a real fleet."""

import os
import re
import signal
import time

import httpx
import pytest
from playwright.sync_api import expect

from e2e.local.traffic import complete, traffic
from e2e.support.browser import chart, opened
from pd_operator.dashboard.history import WINDOW_SECONDS
from tests.support.fleet_waiting import DEADLINE_SECONDS, until

ABOVE_ZERO = re.compile("[1-9]")


@pytest.fixture
def page(browser, up):
    with opened(browser, up.dashboard_url) as page:
        expect(page.locator(".worker")).to_have_count(2)
        yield page


def points(up):
    answer = httpx.get(f"{up.dashboard_url}/api/cluster?name=chat", timeout=DEADLINE_SECONDS)
    return answer.json()["cluster"]["points"]


def test_every_chart_of_the_traffic_moves_under_load(up, page):
    line = chart(page, "Tokens").locator("path.stroke").first
    with traffic(up.url, shared_tokens=32):
        for title in (
            "Requests",
            "Tokens",
            "Time to first token",
            "Time between tokens",
            "Handoff time",
            "Handoff bytes",
            "Prefix cache hits",
        ):
            for figure in chart(page, title).locator(".key:not(.bad) b").all():
                expect(figure).to_have_text(ABOVE_ZERO)
        drawn = line.get_attribute("d").count("L")
        until(lambda: line.get_attribute("d").count("L") > drawn, every=0.2)
        assert complete(up.url, "hello", max_tokens=10**6).status_code == 400
        expect(chart(page, "Errors")).to_contain_text("context_length_exceeded")
    assert len(set(re.findall(r" ([\d.]+)", line.get_attribute("d")))) > 1


def test_a_percentile_below_the_first_bucket_does_not_read_as_no_time_at_all(page):
    def speed_up(route):
        answer = route.fetch().json()
        for point in answer["cluster"]["points"]:
            point |= {"interTokenP50": 0, "interTokenP95": 0.002}
        route.fulfill(json=answer)

    page.route(re.compile(r"/api/cluster\?"), speed_up)
    expect(chart(page, "Time between tokens").locator(".key b")).to_have_text(["≤ 1 ms", "2 ms"])
    page.unroute_all(behavior="wait")


@pytest.mark.parametrize(
    ("pool", "load"),
    [
        ("prefill", {"clients": 12, "prompt_tokens": 3000, "max_tokens": 2}),
        ("decode", {"clients": 12, "prompt_tokens": 16, "max_tokens": 300}),
    ],
)
def test_the_sentence_names_the_pool_that_the_load_strains(up, page, pool, load):
    with traffic(up.url, **load):
        # Until then, the figures still hold some of the previous test's load.
        pure = time.time() + WINDOW_SECONDS
        until(lambda: any(point["at"] > pure for point in points(up)), every=0.5)
        page.reload()
        expect(page.locator(".sentence")).to_have_text(
            re.compile(f"^{pool.capitalize()} limits the fleet: .* grow the {pool} pool.$")
        )
        expect(page.locator(f'[data-role="{pool}"]')).to_contain_text("Bottleneck")


def test_a_killed_worker_shows_as_lost_and_then_as_replaced(up, page):
    (victim,) = up.workers("decode")
    card = page.locator(f'[data-worker="{victim["name"]}"]')
    expect(card).to_have_attribute("data-incarnation", victim["incarnation"])
    with traffic(up.url):
        os.kill(victim["pid"], signal.SIGKILL)
        # On a fast machine, a replacement would be ready between two of the page's refreshes.
        (starting,) = until(lambda: up.workers("decode", "Starting"))
        os.kill(starting["pid"], signal.SIGSTOP)
        try:
            expect(card.locator(".note strong")).to_have_text("Lost")
        finally:
            os.kill(starting["pid"], signal.SIGCONT)
        expect(card.locator(".note strong")).to_have_text("Replaced")
    (successor,) = up.workers("decode")
    assert successor["incarnation"] != victim["incarnation"]
    expect(card).to_have_attribute("data-incarnation", successor["incarnation"])
    expect(card.locator(".badge")).to_have_text("Ready")
    expect(page.locator('.events [data-tone="bad"]').first).to_contain_text(victim["name"])


def test_a_rollout_shows_its_progress_and_which_workers_are_old(up, page):
    pool = page.locator('[data-role="prefill"]')
    up.apply({"rollout": {"paused": True}, "prefill": {"maxBatchTokens": 777}}, wait=False)
    try:
        expect(pool.locator(".rollout")).to_contain_text("Rollout paused 0 of 1 ready")
        expect(pool.locator(".worker")).to_contain_text("(old)")
    finally:
        up.apply({"rollout": {"paused": False}, "prefill": {"maxBatchTokens": None}})
    expect(pool.locator(".rollout")).to_be_hidden()


def test_a_requests_timeline_opens_by_keyboard_and_shows_no_prompt(up, page):
    answer = complete(up.url, "zebra marmalade", max_tokens=5)
    request_id = answer.headers["x-request-id"]
    fetched = []
    page.on("requestfinished", lambda request: fetched.append(request))
    page.get_by_label("Request id").focus()
    page.keyboard.type(request_id)
    page.keyboard.press("Enter")
    timeline = page.locator(".timeline")
    expect(timeline).to_contain_text(f"{answer.json()['usage']['prompt_tokens']} tokens in, 5 out")
    expect(timeline.locator("li strong")).to_contain_text(["queue", "prefill", "handoff", "decode"])
    expect(timeline).to_contain_text("chat-prefill-0")
    page.get_by_role("link", name="Back to the recent").press("Enter")
    page.locator(".slowest a").first.press("Enter")
    expect(timeline).to_be_visible()
    bodies = [request.response().text() for request in fetched.copy()]
    assert any(request_id in body for body in bodies)
    assert not any("marmalade" in body for body in bodies)


def test_a_name_with_html_in_it_stays_text(up, page):
    model = up.spec["model"]["name"]
    markup = page.locator("main img, main u")
    expect(page.locator(".facts")).to_contain_text(model)
    page.get_by_label("Request id").fill(model)
    page.get_by_role("button", name="Trace").click()
    expect(page.locator(".missing")).to_contain_text(model)
    assert markup.count() == 0
    page.get_by_role("link", name="All clusters").click()
    expect(page.locator(".clusters")).to_contain_text(model)
    assert markup.count() == 0
    page.goto(f"{up.dashboard_url}/#/?name=<u>chat")
    expect(page.locator(".empty")).to_have_text("There is no cluster named <u>chat.")


def test_a_workers_card_shows_its_kernels_and_its_warnings_as_text(up, page):
    (worker,) = up.workers("decode")
    card = page.locator(f'[data-worker="{worker["name"]}"]')
    parts = f"{worker['kernels']} kernels · Native engine · {worker['weightFormat']} weights"
    expect(card.locator(".parts")).to_have_text(parts)

    def add_a_warning(route):
        answer = route.fetch().json()
        (row,) = answer["cluster"]["pools"]["decode"]["workers"]
        row["warnings"].append({"reason": "SlowKvTransport", "message": "<u>over TCP"})
        route.fulfill(json=answer)

    page.route(re.compile(r"/api/cluster\?"), add_a_warning)
    expect(card.locator(".warning")).to_have_text("SlowKvTransport · <u>over TCP")
    expect(card.locator(".badge")).to_have_text("Ready")
    assert card.locator("u").count() == 0
    page.unroute_all(behavior="wait")


def test_the_autoscalers_reasons_and_attainment_show_only_while_it_is_on(up, page):
    panel, figures = page.locator(".autoscaling"), chart(page, "Attainment").locator(".key b")
    expect(panel).to_be_hidden()
    targets = {"timeToFirstTokenSeconds": 60, "interTokenSeconds": 10, "attainment": 0.9}
    up.apply({"autoscaling": {"mode": "Recommend", **targets}})
    try:
        with traffic(up.url):
            expect(panel).to_contain_text("Only recommending")
            expect(panel.locator('[data-role="decode"]')).to_contain_text("requests/s ask for")
            expect(figures.first).to_have_text(ABOVE_ZERO)
            expect(figures.last).to_have_text("90%")
            expect(chart(page, "Workers wanted")).to_be_visible()
    finally:
        up.apply({"autoscaling": None})
    expect(panel).to_be_hidden()
    expect(chart(page, "Attainment")).to_be_hidden()


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    page.set_viewport_size({"width": 360, "height": 700})
    until(lambda: chart(page, "Requests").locator("svg").bounding_box()["width"] > 320)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_the_arrow_keys_read_the_charts_past(up, page):
    first = until(lambda: points(up), every=0.2)[0]
    page.reload()
    expect(chart(page, "Requests").locator(".key b").first).not_to_have_text("–")
    page.get_by_role("group", name="Charts").press("Home")
    expect(page.locator(".caption")).to_contain_text(
        time.strftime("At %H:%M:%S", time.localtime(first["at"]))
    )


def test_it_says_when_the_operator_is_out_of_reach(page):
    page.route("**/api/**", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("The operator does not answer")
    assert "Ready" not in page.locator(".badge").all_inner_texts()
    page.unroute("**/api/**")
    expect(page.locator(".verdict")).to_have_text("Ready")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.faults[:] = [fault for fault in page.faults if "net::ERR_FAILED" not in str(fault)]


def test_it_says_when_the_coordinator_is_silent_and_keeps_its_history_through_a_restart(up, page):
    coordinator = up.fleet()["pid"]
    before = until(lambda: points(up), every=0.2)
    os.kill(coordinator, signal.SIGSTOP)
    try:
        expect(page.get_by_role("alert")).to_contain_text("No coordinator has answered since")
    finally:
        os.kill(coordinator, signal.SIGKILL)
    killed = time.time()
    expect(page.get_by_role("alert")).to_be_hidden()
    assert up.fleet()["pid"] != coordinator
    with traffic(up.url):
        until(lambda: any(p["at"] > killed and p["requests"] > 0 for p in points(up)), every=0.5)
    after = points(up)
    assert before[-1] in after
    assert min(point["requests"] for point in after) >= 0
