"""Imports on a link that is slow, and from a source that is frozen. `transferSeconds` is 1."""

from pd_engine.leader.core import SLOW_LINK_SECONDS
from pd_engine.protocol import messages
from pd_engine.protocol.errors import Code
from tests.sim.run import settle
from tests.sim.test_scenarios import Scene

ROOMY = {"kvCacheTokens": 2048}


def slow_scene(block_seconds, prefill=ROOMY):
    scene = Scene(prefill, ROOMY | {"tensorParallel": 2}, timeouts={"queueSeconds": 30})
    for rank in scene.decode.ranks:
        rank.block_seconds = block_seconds
    return scene


def warnings(scene):
    workers = scene.coordinator.core.membership.workers.values()
    return [warning for worker in workers for warning in worker.status.warnings]


def test_imports_that_need_many_deadlines_in_all_wait_their_turn_and_the_link_is_named():
    scene = slow_scene(block_seconds=0.05)
    started = scene.world.now
    clients = [scene.ask(8, max_tokens=2) for _ in range(64)]
    scene.until(lambda: all(client.ending for client in clients))
    assert {client.ending for client in clients} == {"length"}
    assert scene.world.now - started > 6
    [warning] = warnings(scene)
    assert warning.reason == "SlowKvTransport"
    assert f"worker {scene.prefill.settings.incarnation} arrives at" in warning.message

    scene.decode.skew += SLOW_LINK_SECONDS
    scene.until(lambda: not warnings(scene))


def test_reads_shrink_until_each_meets_its_deadline():
    """A read of the largest size has two blocks here."""
    scene = slow_scene(block_seconds=0.7)
    assert scene.answer(32).ending == "length"
    settle(scene.fleet, scene.clients)


def test_a_fast_link_is_not_called_slow():
    scene = slow_scene(block_seconds=0.001)
    clients = [scene.ask() for _ in range(16)]
    settle(scene.fleet, scene.clients)
    assert {client.ending for client in clients} == {"length"}
    assert not warnings(scene)


def test_a_client_that_leaves_the_queue_is_never_read_for():
    scene = slow_scene(block_seconds=0.2)
    first, last = scene.ask(40), scene.ask(8)
    scene.until(lambda: sum(bool(chunk.summary) for chunk in scene.told(messages.Chunk)) == 2)
    scene.coordinator.cancel(last)
    scene.until(lambda: len(scene.decode.core.serving.sequences.live) == 1)
    scene.world.run_until(lambda: False, 0.05)
    assert not scene.blocks().quarantined
    assert not first.ending
    settle(scene.fleet, scene.clients)
    assert first.ending == "length"


def test_a_source_that_hangs_times_out_its_own_queue_at_once_and_holds_up_no_other():
    scene = slow_scene(block_seconds=0.02, prefill=ROOMY | {"replicas": 2})
    hung = scene.prefill.settings.incarnation
    rank, obey = scene.decode.ranks[0], scene.decode.ranks[0].obey

    def hang_reads(command):
        if getattr(command, "source", None) == hung:
            rank.mishaps.append("hang")
        obey(command)

    rank.obey = hang_reads
    started = scene.world.now
    clients = [scene.ask(8, max_tokens=2) for _ in range(24)]
    scene.until(lambda: len(scene.told(messages.Reserve)) == len(clients))
    sources = {tuple(each.data.prompt): each.source for each in scene.told(messages.Reserve)}
    victims = [client for client in clients if sources[tuple(client.prompt)] == hung]
    others = [client for client in clients if client not in victims]
    assert len(victims) > 4 < len(others)

    scene.until(lambda: all(client.ending for client in others))
    assert {client.ending for client in others} == {"length"}
    assert not any(client.ending for client in victims)
    scene.until(lambda: all(client.ending for client in victims))
    assert {client.ending.code for client in victims} == {Code.KV_TRANSFER_TIMEOUT}
    assert scene.world.now - started < 2
    assert scene.blocks().quarantined <= 4
