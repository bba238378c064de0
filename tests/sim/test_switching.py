"""Switches of role and sleeping fleets, at the moments that random seeds seldom meet."""

import pytest

from pd_admin.assignments import Assignment
from pd_engine.coordinator.core import Coordinator
from pd_engine.leader.imports import Imports
from pd_engine.leader.sequence import SequenceKind, SequenceState
from pd_engine.protocol import messages
from pd_engine.protocol.errors import Code
from pd_engine.protocol.sampling import Sampling
from pd_engine.settings import CoordinatorSettings
from tests.sim.coordinator import Client
from tests.sim.fleet import Fleet, spec
from tests.sim.run import fill_the_pool, settle
from tests.sim.world import Violation, World

PATIENT = {"peerSeconds": 5, "replaceSeconds": 30, "queueSeconds": 20}


def start(pool=(), coordinators=1, decode=1, **sections):
    manifest = spec(pool, dict(pool) | {"replicas": decode}, roleSwitching=True, **sections)
    return Fleet(World(0), manifest, coordinators).start()


def ask(fleet, prompt, max_tokens=4, through=0):
    client = Client(
        f"client-{next(fleet.world.ids)}", list(prompt), Sampling(max_tokens=max_tokens)
    )
    fleet.coordinators[through].submit(client)
    return client


def until(fleet, condition):
    assert fleet.world.run_until(condition, 60), fleet.world.story(last=40)


def resize(fleet, prefill, decode):
    sizes = {"prefill": prefill, "decode": decode}
    pools = {role: fleet.manifest[role] | {"replicas": size} for role, size in sizes.items()}
    fleet.apply(fleet.manifest | pools)


def assign(fleet, worker, role, number=1, through=0):
    incarnation = worker.settings.incarnation
    assignment = Assignment(incarnation=incarnation, number=number, role=role, revision="")
    fleet.coordinators[through].assign([assignment])


def sequences(worker):
    return list(worker.core.serving.sequences.live.values())


def test_a_moved_worker_keeps_its_prefix_cache_and_every_coordinator_routes_by_it():
    fleet = start(coordinators=2, decode=2)
    workers, prompts = set(fleet.workers), [range(17), range(20, 37)]
    settle(fleet, [ask(fleet, prompt) for prompt in prompts])
    (first,) = fleet.role("prefill")
    first.core.serving.block_manager.device.withdraw_all()
    views = [each.core.membership.find(first.settings.incarnation) for each in fleet.coordinators]
    until(fleet, lambda: not any(view.prefixes for view in views))
    resize(fleet, 2, 1)
    settle(fleet, [])
    again = [ask(fleet, prompt, through=index) for index, prompt in enumerate(prompts)]
    settle(fleet, again)
    assert set(fleet.workers) == workers
    assert sorted(client.cached_tokens for client in again) == [0, 16]


def test_a_stream_goes_on_where_it_is_when_its_worker_switches():
    fleet = start(decode=2)
    for rank in (rank for worker in fleet.role("decode") for rank in worker.ranks):
        rank.slowness = 5
    clients = [ask(fleet, [token], max_tokens=60) for token in (1, 2)]
    until(fleet, lambda: all(len(client.tokens) > 2 for client in clients))
    resize(fleet, 2, 1)
    until(fleet, lambda: len(fleet.role("prefill")) == 2)
    assert [client.ending for client in clients] == [None, None]
    settle(fleet, clients)
    assert [client.ending for client in clients] == ["length", "length"]
    assert not fleet.world.reached["event requeued"]


def cross_two_reservations():
    """Each worker holds a reservation that fills it, and is then sent the other one's prefill."""
    fleet = start({"kvCacheTokens": 32}, coordinators=2, timeouts=PATIENT)
    (one,), (other,) = fleet.role("prefill"), fleet.role("decode")
    world, first = fleet.world, fleet.coordinators[0]
    fleet.network.cut_until[first, one] = world.now + 2
    clients = [ask(fleet, range(26))]
    until(fleet, lambda: sequences(other))
    assign(fleet, one, "decode", through=1)
    assign(fleet, other, "prefill", through=1)
    world.run_until(lambda: False, 0.1)
    clients.append(ask(fleet, range(1, 27), through=1))
    world.run_until(lambda: False, 1.5)  # After a second it is sent on, though there is no room.
    assign(fleet, one, "prefill", number=2, through=1)
    until(fleet, lambda: all(client.ending for client in clients))
    return fleet, clients


def test_switches_that_cross_two_handoffs_do_not_deadlock():
    fleet, clients = cross_two_reservations()
    assert [client.ending for client in clients] == ["length", "length"]
    fill_the_pool(fleet)


def test_a_switch_that_keeps_its_reservations_is_caught(monkeypatch):
    monkeypatch.setattr(Imports, "awaiting_first_chunk", lambda _: [])
    with pytest.raises(Violation, match="waits for memory behind reservations"):
        cross_two_reservations()


def test_an_export_goes_on_while_an_old_stream_waits_for_its_blocks():
    fleet = start({"kvCacheTokens": 40, "maxBatchTokens": 2}, timeouts=PATIENT)
    (one,), (other,) = fleet.role("prefill"), fleet.role("decode")
    other.ranks[0].slowness = 5
    stream = ask(fleet, [1], max_tokens=38)
    until(fleet, lambda: len(stream.tokens) > 1)
    assign(fleet, one, "decode")
    assign(fleet, other, "prefill")
    until(fleet, lambda: other.role == "prefill")
    late = ask(fleet, range(28))

    def is_starved():
        running = {s.kind for s in sequences(other) if s.state is SequenceState.RUNNING}
        is_full = not other.core.serving.block_manager.device.available
        return is_full and running == {SequenceKind.LOCAL, SequenceKind.EXPORT}

    until(fleet, is_starved)
    settle(fleet, [stream, late])
    assert (stream.ending, late.ending) == ("length", "length")


def test_a_worker_that_does_not_announce_the_ability_is_sent_no_assignment():
    fleet = start()
    (worker,) = fleet.role("decode")
    hello = messages.Hello(
        name="old", incarnation="old", role="decode", shape=worker.settings.shape
    )
    core = Coordinator(CoordinatorSettings())
    core.received(1, hello, 0)
    core.assign("old", messages.Assign(1, "prefill", ""))
    assert core.advance(0) == []


SLEEPS = {"decode": {"minReplicas": 0}, "prefill": {"minReplicas": 0}, "wakeSeconds": 20}


def asleep():
    """A fleet whose coordinator may sleep, and whose pools are held at zero until the test says."""
    fleet = Fleet(World(0), spec({"replicas": None}, {"replicas": None}, autoscaling=SLEEPS))
    resize(fleet, 1, 1)
    settle(fleet.start(), [])
    resize(fleet, 0, 0)
    until(fleet, lambda: not fleet.pods)
    assert fleet.coordinators[0].core.is_asleep()
    return fleet


def test_requests_outwait_queue_seconds_for_a_sleeping_fleet_and_then_for_their_turn():
    fleet = asleep()
    clients = [ask(fleet, range(start, start + 40), max_tokens=20) for start in range(6)]
    fleet.world.run_until(lambda: False, 15)
    resize(fleet, 1, 1)
    settle(fleet, clients)
    assert {client.ending for client in clients} == {"length"}


def test_a_request_fails_if_the_fleet_has_not_woken_within_wake_seconds():
    fleet = asleep()
    client, began = ask(fleet, [1]), fleet.world.now
    until(fleet, lambda: client.ending)
    assert client.ending.code == Code.NO_CAPACITY
    assert "within 20 s" in client.ending.message
    assert fleet.world.now - began == pytest.approx(20, abs=0.5)


def test_a_fleet_whose_workers_were_lost_is_not_asleep():
    fleet = asleep()
    resize(fleet, 1, 1)
    settle(fleet, [])
    fleet.role("decode")[0].die(137)
    core = fleet.coordinators[0].core
    until(fleet, core.is_at_zero)
    assert not core.is_asleep()
