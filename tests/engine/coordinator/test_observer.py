from pd_engine.coordinator.effects import Event, Note
from pd_engine.coordinator.membership import Membership
from pd_engine.coordinator.metrics import Metrics
from pd_engine.coordinator.observer import RequestObserver
from pd_engine.coordinator.timelines import Origin, Timeline
from pd_engine.coordinator.usage import Usage
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.sampling import Sampling


def test_the_time_to_a_first_token_includes_reading_and_tokenizing_the_request():
    usage, timeline = Usage(), Timeline("id", Origin("/v1/completions", "tenant"), None, started=10)
    observer = RequestObserver(Metrics("c", Membership([]), None), usage, timeline, now=12)
    request = EngineRequest("id", 0, "fingerprint", [1], Sampling(max_tokens=1))
    observer.noted(Note(request, Event.FIRST_TOKEN, "worker"), now=13)
    assert usage.first_token_seconds == 3
