from pd_admin.load import WINDOW_SECONDS, LoadView, add_up
from pd_engine.coordinator.effects import Deliver, End, Event, Note
from pd_engine.coordinator.load import LoadMeter
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.sampling import Sample, Sampling


def started_meter(now=0):
    meter = LoadMeter()
    meter.record([], now)
    return meter


def serve(meter, at, token_times=(), ending="length", ends_at=None, cached=0):
    request = EngineRequest("id", 0, "model", [0] * 100, Sampling(max_tokens=9))
    request.cached_tokens = cached
    meter.record([Note(request, Event.QUEUED)], at)
    for time in token_times:
        request.generated.append(0)
        meter.record([Deliver(request, Sample(0))], time)
    if ending:
        last = Note(request, Event.CANCELLED) if ending == "left" else End(request, ending)
        meter.record([last], ends_at or token_times[-1])


def test_each_second_counts_what_was_offered_and_what_was_served():
    meter = started_meter()
    serve(meter, 0.5, [1.5, 1.6, 1.7], cached=60)
    meter.refused(2.5)
    load = meter.view([], 3.5)
    assert load.traffic.model_dump() == {
        "requests": [1, 0, 1],
        "unread": [0, 0, 1],
        "promptTokens": [100, 0, 0],
        "started": [0, 1, 0],
        "startedTokens": [0, 100, 0],
        "cachedTokens": [0, 60, 0],
        "outputTokens": [0, 3, 0],
        "contextTokens": [0, 306, 0],
        "finished": [0, 1, 0],
        "finishedTokens": [0, 3, 0],
    }
    assert (load.prompts, load.idle_seconds) == ([(40, 1)], 1)
    assert LoadView.model_validate_json(load.model_dump_json()) == load


def test_a_request_attains_only_if_it_meets_both_targets_and_bad_input_does_not_count():
    meter = started_meter()
    serve(meter, 0, [2, 2.05, 2.1])
    serve(meter, 3, [5.1, 5.15])
    serve(meter, 6, [7, 7.05, 7.3])
    serve(meter, 8, ending="left", ends_at=11)
    serve(meter, 12, ending=Failure(Code.NO_CAPACITY, ""), ends_at=13)
    serve(meter, 14, ending=Failure(Code.CONTEXT_LENGTH_EXCEEDED, ""), ends_at=14)
    load = meter.view([], 16)
    assert (load.attainment(2, 0.1), load.attainment(3, 0.2)) == (1 / 5, 4 / 5)


def test_old_figures_expire_and_a_running_request_is_not_idleness():
    meter = started_meter()
    serve(meter, 0, [1, 2])
    load = meter.view([], 10_002)
    assert load.traffic.requests == [0] * WINDOW_SECONDS
    assert (load.attainment(2, 0.1), load.idle_seconds) == (None, 10_000)
    serve(meter, 10_002, ending=None)
    assert meter.view([], 20_000).idle_seconds == 0


def test_the_loads_of_an_older_and_a_younger_coordinator_add_up():
    older, younger = started_meter(), started_meter(2)
    serve(older, 0, [0.5, 0.55])
    serve(older, 3, [3.1, 3.15])
    serve(younger, 3.2, [3.3, 3.9])
    load = add_up([older.view([], 4), younger.view([], 4)])
    assert load.traffic.requests == [1, 0, 0, 2]
    assert (load.prompts, load.attainment(2, 0.1), load.idle_seconds) == ([(100, 3)], 2 / 3, 0.1)
