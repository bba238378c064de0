"""Every order of events for one request and one fault. Each expected ending must occur in one."""

import pytest

from tests.sim import search
from tests.sim.fleet import spec

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "endings"),
    [
        (search.client_leaves, {"length", "cancelled"}),
        (search.coordinator_dies, {"length", "connection reset"}),
        (search.prefill_dies, {"length", "worker_lost", "kv_transfer_failed"}),
        (search.decode_dies, {"length", "worker_lost"}),
        (search.prefill_session_ends, {"length", "worker_lost"}),
        (search.decode_session_ends, {"length", "worker_lost"}),
        (search.read_fails, {"length", "kv_transfer_failed"}),
        (search.read_times_out, {"length", "kv_transfer_timeout"}),
        (search.prefill_drains, {"length"}),
        (search.decode_drains, {"length"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_every_interleaving_ends_once_and_frees_everything(fault, endings):
    _, seen = search.search(fault)
    assert set(seen) == endings


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("fault", [search.read_fails, search.read_times_out, search.prefill_dies])
def test_every_interleaving_resumes(fault):
    states, seen = search.search(fault, spec(routing={"maxRetries": 1}))
    print(f"\n{fault.__name__}: {states} states")
    assert set(seen) == {"length"}
