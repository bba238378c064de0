"""While a change of model is under way, new requests follow each model's capacity."""

from collections import Counter

from pd_engine.coordinator.core import Coordinator
from pd_engine.protocol import messages
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.sampling import Sampling
from pd_engine.protocol.topology import Shape, Source
from pd_engine.settings import CoordinatorSettings


def halfway(**decode_workers):
    core = Coordinator(CoordinatorSettings())
    roles = [
        (f, r) for f, count in decode_workers.items() for r in ["prefill", *["decode"] * count]
    ]
    for session, (fingerprint, role) in enumerate(roles):
        name = f"{role}-{session}"
        offer = messages.Offer(
            source=Source(name, fingerprint, Shape(), 100, []),
            names=["chat"],
            context_tokens=100,
            block_size=16,
            block_bytes=0,
            batch_tokens=512,
            max_sequences=8,
            prefix_caching=True,
        )
        hello = messages.Hello(name=name, incarnation=name, role=role, shape=Shape())
        for message in (hello, offer, messages.AssetsGiven(Assets(10, {}))):
            core.received(session, message, 0)
    return core


def chosen(core, count):
    return Counter(core.choose_cohort("chat").fingerprint for _ in range(count))


def test_an_idle_fleet_divides_requests_as_it_divides_its_decode_workers():
    assert chosen(halfway(old=1, new=1), 10) == {"old": 5, "new": 5}
    assert chosen(halfway(old=3, new=1), 12) == {"old": 9, "new": 3}


def test_a_cohort_with_a_queue_is_passed_over():
    core = halfway(old=3, new=1)
    core.submit(EngineRequest("waits", 0, "old", [1], Sampling(max_tokens=4)), 0)
    core.advance(0)
    assert chosen(core, 4) == {"new": 4}
