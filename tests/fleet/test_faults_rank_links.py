"""A message is lost between a leader and the rank in its second pod. That ends the whole worker.

Each case costs two starts of a worker, so `make test` has only the loss that matters most: the word
that a read has ended.
"""

from typing import get_args

import pytest
from msgspec.structs import replace

from pd_engine.protocol import commands as c
from tests.support.checkpoints import KV_BYTES_PER_TOKEN
from tests.support.fleet_faults import (
    BLOCK,
    POOL_TOKENS,
    assert_ended,
    assert_right,
    new_prompt,
    scenario,
    tapped_fleet,
)
from tests.support.fleet_processes import free_port
from tests.support.fleet_waiting import until
from tests.support.relay_tap import RankTap

TWO_PODS = {"pipeline_parallel": 2, "pod_count": 2, "host_cache_tokens": POOL_TOKENS}
ONE_POD = {"pipeline_parallel": 1, "pod_count": 1, "dtype": "float32"}


@pytest.fixture(scope="module")
def shared():
    with tapped_fleet(transport="Nixl") as fleet:
        yield fleet


@pytest.fixture
def tap(shared):
    with scenario(shared), RankTap(free_port()) as tap:
        yield tap
        shared.restart(shared.decode, **ONE_POD)


@pytest.fixture
def lose(shared, tap):
    """Gives a function that replaces decode by a worker whose link will lose a message of a kind."""

    def lose(kind):
        trap = (tap.up if issubclass(kind, c.Report) else tap.down).lose(kind)
        ports = {"rank_port": tap.target_port, "followers": {"rank_port": tap.port}}
        # There are no native kernels for float16, which makes the ranks warn as they start.
        dtype = "float16" if kind is c.Warned else "float32"
        shared.restart(shared.decode, **ports, **TWO_PODS, dtype=dtype)
        return trap

    return lose


def only_start(fleet):
    pass


def ask(fleet, length=100):
    fleet.wait_ready(fleet.decode)
    assert_ended(fleet, fleet.send(new_prompt(length), 8).result(), "worker_lost")


def ask_with_a_grammar(fleet):
    fleet.wait_ready(fleet.decode)
    pattern = {"structured_outputs": {"regex": "[a-z]{200}"}, "ignore_eos": False}
    assert_ended(fleet, fleet.send(new_prompt(100), 8, **pattern).result(), "worker_lost")


def push_blocks_to_the_host(fleet):
    fleet.wait_ready(fleet.decode)
    assert_right(fleet, fleet.complete(new_prompt(POOL_TOKENS - BLOCK), 2))
    ask(fleet, POOL_TOKENS - BLOCK)


def reconnect_prefill(fleet):
    fleet.wait_ready(fleet.decode)
    assert_right(fleet, fleet.complete(new_prompt(100), 2))
    fleet.prefill.tap.reset()


def evict_the_second_pod(fleet):
    fleet.wait_ready(fleet.decode)
    fleet.decode.pods[1].terminate()


PROVOKED_BY = {
    **dict.fromkeys(
        [c.Load, c.Progressed, c.Loaded, c.Allocate, c.Warned, c.Allocated], only_start
    ),
    **dict.fromkeys([c.AddSource, c.Read, c.ReadEnded, c.Step, c.StepEnded], ask),
    **dict.fromkeys([c.Copy, c.CopyEnded], push_blocks_to_the_host),
    **dict.fromkeys([c.Compile, c.CompileEnded], ask_with_a_grammar),
    c.ForgetSource: reconnect_prefill,
    c.DrainAsked: evict_the_second_pod,
}


def test_a_restore_that_fails_on_one_rank_is_a_cache_miss(shared, tap):
    """The second rank is told of a host slot that it lacks, so its blocks keep another prompt's KV."""
    ports = {"rank_port": tap.target_port, "followers": {"rank_port": tap.port}}
    shared.wait_ready(
        shared.restart(shared.decode, **ports, **TWO_PODS | {"host_cache_tokens": 8192})
    )
    prompt = new_prompt(10 * BLOCK + 5)

    def blocks_read_after_an_eviction():
        assert_right(shared, shared.complete(new_prompt(POOL_TOKENS - BLOCK), 2))
        before = shared.metric("handoff_bytes_total")
        assert_right(shared, shared.complete(prompt, 8))
        return (shared.metric("handoff_bytes_total") - before) / (BLOCK * KV_BYTES_PER_TOKEN)

    def misdirect(copy):
        return replace(copy, restores=[(10**6, block) for _, block in copy.restores])

    assert_right(shared, shared.complete(prompt, 8))
    assert blocks_read_after_an_eviction() == 1
    trap = tap.down.edit(c.Copy, misdirect, when=lambda copy: copy.restores)
    assert blocks_read_after_an_eviction() == 11
    assert c.CopyEnded(trap.wait().number, ok=False) in tap.up.seen(c.CopyEnded)
    assert "A copy between the cache and host memory failed" in shared.decode.pods[1].log
    shared.assert_settled()


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=() if k is c.ReadEnded else pytest.mark.soak) for k in PROVOKED_BY],
)
def test_a_message_lost_on_a_ranks_link_ends_its_worker(shared, lose, kind):
    trap = lose(kind)
    PROVOKED_BY[kind](shared)
    trap.wait()
    first, second = shared.decode.pods
    assert (first.wait(), second.wait()) == (1, 1)
    assert first.last_words.startswith("RankLost: rank 1 was lost: ")
    assert "a message was lost" in (first.last_words if issubclass(kind, c.Report) else second.log)


@pytest.mark.soak
def test_a_rank_whose_greeting_is_lost_ends_its_pod(shared, lose):
    """The leader never knew it, and waits on. The operator replaces a worker when any pod exits."""
    lose(c.Joined).wait()
    assert shared.decode.pods[1].wait() == 1
    assert until(lambda: shared.view(shared.decode))["state"] == "Starting"


@pytest.mark.soak
def test_a_rank_whose_dismissal_is_lost_exits_all_the_same(shared, lose):
    trap = lose(c.Exit)
    shared.wait_ready(shared.decode)
    first, second = shared.decode.pods
    first.terminate()
    trap.wait()
    assert (first.wait(), second.wait()) == (0, 1)


@pytest.mark.soak
def test_a_rank_whose_report_of_failure_is_lost_ends_its_worker_and_logs_why(shared, tap, lose):
    trap = lose(c.Failed)
    shared.wait_ready(shared.decode)
    tap.down.inject("no command")
    report = trap.wait()
    first, second = shared.decode.pods
    assert (first.wait(), second.wait()) == (1, 1)
    assert first.last_words.startswith("RankLost: rank 1 was lost: ")
    assert report.message in second.log


def test_every_kind_of_message_is_lost_here():
    assert {*PROVOKED_BY, c.Joined, c.Exit, c.Failed} == {*get_args(c.Command), *get_args(c.Report)}
