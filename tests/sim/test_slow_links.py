"""Imports on a link that is slow, and from a source that is frozen. `transferSeconds` is 1."""

from pd_engine.leader.core import SLOW_LINK_SECONDS
from pd_engine.protocol import messages
from pd_engine.protocol.errors import Code
from tests.sim.run import settle
from tests.sim.test_scenarios import Scenario

ROOMY = {"kvCacheTokens": 2048}


def slow_scenario(block_seconds, prefill=ROOMY):
    scenario = Scenario(prefill, ROOMY | {"tensorParallel": 2}, timeouts={"queueSeconds": 30})
    for rank in scenario.decode.ranks:
        rank.block_seconds = block_seconds
    return scenario


def warnings(scenario):
    workers = scenario.coordinator.core.membership.workers.values()
    return [warning for worker in workers for warning in worker.status.warnings]


def test_imports_that_need_many_deadlines_in_all_wait_their_turn_and_the_link_is_named():
    scenario = slow_scenario(block_seconds=0.05)
    started = scenario.world.now
    clients = [scenario.ask(8, max_tokens=2) for _ in range(64)]
    scenario.until(lambda: all(client.ending for client in clients))
    assert {client.ending for client in clients} == {"length"}
    assert scenario.world.now - started > 6
    [warning] = warnings(scenario)
    assert warning.reason == "SlowKvTransport"
    assert f"worker {scenario.prefill.settings.incarnation} arrives at" in warning.message

    scenario.decode.skew += SLOW_LINK_SECONDS
    scenario.until(lambda: not warnings(scenario))


def test_reads_shrink_until_each_meets_its_deadline():
    """A read of the largest size has two blocks here."""
    scenario = slow_scenario(block_seconds=0.7)
    assert scenario.answer(32).ending == "length"
    settle(scenario.fleet, scenario.clients)


def test_a_fast_link_is_not_called_slow():
    scenario = slow_scenario(block_seconds=0.001)
    clients = [scenario.ask() for _ in range(16)]
    settle(scenario.fleet, scenario.clients)
    assert {client.ending for client in clients} == {"length"}
    assert not warnings(scenario)


def test_a_client_that_leaves_the_queue_is_never_read_for():
    scenario = slow_scenario(block_seconds=0.2)
    first, last = scenario.ask(40), scenario.ask(8)
    scenario.until(
        lambda: sum(bool(chunk.summary) for chunk in scenario.sent_to_decode(messages.Chunk)) == 2
    )
    scenario.coordinator.cancel(last)
    scenario.until(lambda: len(scenario.decode.core.serving.sequences.live) == 1)
    scenario.world.run_until(lambda: False, 0.05)
    assert not scenario.blocks().quarantined
    assert not first.ending
    settle(scenario.fleet, scenario.clients)
    assert first.ending == "length"


def test_a_source_that_hangs_times_out_its_own_queue_at_once_and_holds_up_no_other():
    scenario = slow_scenario(block_seconds=0.02, prefill=ROOMY | {"replicas": 2})
    hung = scenario.prefill.settings.incarnation
    rank, execute = scenario.decode.ranks[0], scenario.decode.ranks[0].execute

    def hang_reads(command):
        if getattr(command, "source", None) == hung:
            rank.pending_faults.append("hang")
        execute(command)

    rank.execute = hang_reads
    started = scenario.world.now
    clients = [scenario.ask(8, max_tokens=2) for _ in range(24)]
    scenario.until(lambda: len(scenario.sent_to_decode(messages.Reserve)) == len(clients))
    sources = {
        tuple(each.data.prompt): each.source for each in scenario.sent_to_decode(messages.Reserve)
    }
    affected = [client for client in clients if sources[tuple(client.prompt)] == hung]
    others = [client for client in clients if client not in affected]
    assert len(affected) > 4 < len(others)

    scenario.until(lambda: all(client.ending for client in others))
    assert {client.ending for client in others} == {"length"}
    assert not any(client.ending for client in affected)
    scenario.until(lambda: all(client.ending for client in affected))
    assert {client.ending.code for client in affected} == {Code.KV_TRANSFER_TIMEOUT}
    assert scenario.world.now - started < 2
    assert scenario.blocks().quarantined <= 4
