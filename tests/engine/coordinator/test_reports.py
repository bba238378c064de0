"""What is kept and told of requests that have ended."""

import io
import json
import threading

from pd_admin.timeline import MAX_CALLER_ID_CHARACTERS
from pd_engine.api.origin import origin_of
from pd_engine.coordinator import reports
from pd_engine.coordinator.timelines import KEPT_REQUESTS, Timelines
from pd_engine.settings import CoordinatorSettings

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def origin(**headers):
    given = [(name.replace("_", "-").encode(), value) for name, value in headers.items()]
    return origin_of({"path": "/v1/completions", "headers": given}, "default")


def ended(timelines, name, code="ok", at=0, **headers):
    timelines.begin(name, origin(**headers), at)
    return timelines.end(name, code, at)


def test_a_callers_headers_are_bounded_and_never_refused():
    assert origin(x_request_id="é".encode() * 9000).caller_id == "é" * MAX_CALLER_ID_CHARACTERS
    assert origin(x_request_id=b"\xff").caller_id == "\ufffd"
    assert origin(traceparent=f"00-{TRACE}-00f067aa0ba902b7-01".encode()).trace_id == TRACE
    for nonsense in b"", b"\xff", b"00-" + b"0" * 32 + b"-00f067aa0ba902b7-01":
        assert origin(traceparent=nonsense).trace_id is None


def test_a_caller_cannot_take_over_the_id_of_another_request():
    timelines = Timelines(starts_traces=False)
    first = ended(timelines, "a", x_request_id=b"mine")
    ended(timelines, "b", at=1, x_request_id=b"a")
    assert timelines.find("a") is timelines.find("mine") is first
    assert ended(timelines, "c", at=2, x_request_id=b"mine") is timelines.find("mine")


def test_a_failure_outlasts_any_number_of_successes_and_refusals():
    timelines = Timelines(starts_traces=False)
    rare = ended(timelines, "rare", "worker_lost")
    for number in range(1, 2 * KEPT_REQUESTS):
        ended(timelines, str(number), ("ok", "overloaded", "cancelled")[number % 3], number)
    failed = timelines.failed(1000)
    assert [each.code for each in failed] == ["overloaded"] * 100 + ["worker_lost"]
    assert timelines.find("rare") is rare
    assert timelines.failed(3) == [*failed[:2], rare]


def test_a_blocked_log_holds_nothing_up_and_what_it_misses_is_counted(monkeypatch):
    class Blocked(io.StringIO):
        def flush(self):
            blocked.set()
            released.wait()

    blocked, released, left_out, output = threading.Event(), threading.Event(), [], Blocked()
    monkeypatch.setattr("sys.stdout", output)
    monkeypatch.setattr(reports, "MAX_WAITING", 3)
    timelines = Timelines(starts_traces=False)
    reporting = reports.Reports(CoordinatorSettings(request_log=True), lambda: left_out.append(1))
    hostile = 'a"\x1b\u2028'
    for number in range(10):
        reporting.add(ended(timelines, str(number), x_request_id=hostile.encode()))
        blocked.wait()
    released.set()
    reporting.close()
    lines = [json.loads(line) for line in output.getvalue().splitlines()]
    assert [(line["request_id"], line["caller_id"]) for line in lines] == [
        (n, hostile) for n in "0123"
    ]
    assert len(left_out) == 6
