"""Particular faults at particular moments, with several ranks on each side."""

import math

import pytest

from pd_engine.leader.sequence import SequenceState
from pd_engine.protocol import messages
from pd_engine.protocol.errors import Code
from pd_engine.protocol.sampling import Sampling
from tests.sim import faults, search
from tests.sim.coordinator import Client
from tests.sim.fleet import Fleet, spec
from tests.sim.run import fill_the_pool, settle
from tests.sim.world import World

WIDE = {"tensorParallel": 2, "pipelineParallel": 2}


class Scenario:
    def __init__(self, prefill=WIDE, decode=WIDE, **sections):
        self.world = World(0)
        self.fleet = Fleet(self.world, spec(prefill, decode, **sections)).start()
        self.coordinator = self.fleet.coordinators[0]
        self.prefill, self.decode = self.fleet.role("prefill")[0], self.fleet.role("decode")[0]
        self.clients = []

    def ask(self, prompt=14, max_tokens=8, seed=0):
        if isinstance(prompt, int):
            prompt = [self.world.random.randrange(50) for _ in range(prompt)]
        client = Client(
            f"client-{len(self.clients)}", prompt, Sampling(max_tokens=max_tokens, seed=seed)
        )
        self.clients.append(client)
        self.coordinator.submit(client)
        return client

    def until(self, condition):
        assert self.world.run_until(condition, 30), self.world.format_timeline(last=40)

    def answer(self, *args, **named):
        client = self.ask(*args, **named)
        self.until(lambda: client.ending)
        return client

    def blocks(self, tier="device"):
        return getattr(self.decode.core.serving.block_manager, tier).counts()

    def sent_to_decode(self, kind):
        return [message for _, message in self.decode.message_log if isinstance(message, kind)]

    def finish(self):
        settle(self.fleet, self.clients)
        for rank in self.decode.ranks:
            rank.slowness = 1  # A slowed rank's read may outlast transferSeconds, which is no leak.
        fill_the_pool(self.fleet)


@pytest.mark.parametrize("distort", faults.DISTORTIONS)
@pytest.mark.parametrize("cached", [False, True])
def test_a_wrong_length_or_summary_is_refused_before_commit(distort, cached):
    scenario = Scenario()
    prefix = scenario.answer(9).prompt[:8] if cached else []
    commits = len(scenario.sent_to_decode(messages.Commit))
    scenario.fleet.network.interceptors.append(faults.distorting(distort))
    assert scenario.answer([*prefix, *range(10)]).ending.code == Code.KV_HANDOFF_MISMATCH
    assert len(scenario.sent_to_decode(messages.Commit)) == commits
    scenario.finish()


def test_only_what_decode_lacks_is_read():
    """Decode has the first turn's prompt and its reply."""
    scenario = Scenario()
    first = scenario.answer(10, max_tokens=8)
    second = scenario.answer([*first.prompt, *first.tokens, 1, 2, 3])
    assert second.ending == "length"
    assert second.cached_tokens == 8  # all that prefill ever saw, in whole blocks
    last = scenario.sent_to_decode(messages.Chunk)[-1]
    assert (last.start, last.end) == (16, 21)
    scenario.finish()


def test_a_stream_resumes_elsewhere_from_its_tokens():
    scenario = Scenario(decode=WIDE | {"replicas": 2}, routing={"maxRetries": 1})
    client = scenario.ask(max_tokens=45, seed=3)
    scenario.until(lambda: len(client.tokens) > 3)
    next(w for w in scenario.fleet.role("decode") if w.core.serving.sequences.live).die(137)
    assert len(client.tokens) < 45
    scenario.finish()
    assert client.ending == "length"
    assert scenario.world.reached["event retried"] == 1


def test_a_request_that_keeps_killing_workers_stops_at_its_retry_limit():
    scenario = Scenario(routing={"maxRetries": 2})
    client = scenario.ask(max_tokens=45)
    killed = []
    while not client.ending:
        scenario.world.run_until(lambda: False, 0.01)
        for worker in scenario.fleet.role("decode"):
            if worker.core.serving and worker.core.serving.sequences.live:
                worker.die(137)
                killed.append(worker)
    assert (client.ending.code, len(killed)) == (Code.WORKER_LOST, 3)
    scenario.finish()


def test_a_worker_at_its_drain_deadline_passes_its_streams_on_without_retries():
    scenario = Scenario(timeouts={"drainSeconds": 0.1})
    client = scenario.ask(max_tokens=45)
    scenario.until(lambda: len(client.tokens) > 1)
    scenario.fleet.evict(scenario.decode)
    scenario.finish()
    assert client.ending == "length"
    assert scenario.world.reached["event requeued"] == 1


@pytest.mark.parametrize(
    ("other", "code"), [([], Code.KV_TRANSFER_TIMEOUT), (["fail"], Code.KV_TRANSFER_FAILED)]
)
def test_nothing_is_freed_while_one_ranks_read_is_out(other, code):
    scenario = Scenario()
    scenario.answer()  # Once the link is known to be fast, a whole prompt is read at once.
    scenario.decode.message_log.clear()
    cut = scenario.prefill, scenario.decode.ranks[3]
    scenario.fleet.network.cut_until[cut] = math.inf
    scenario.decode.ranks[0].pending_faults += other
    assert scenario.answer().ending.code == code
    scenario.until(lambda: not scenario.blocks().held)
    assert scenario.blocks().quarantined == 4
    assert not scenario.sent_to_decode(messages.Commit)
    assert not scenario.coordinator.core.can_serve(scenario.world.now + 1)
    scenario.until(lambda: not scenario.blocks().quarantined)  # the connection is reported dead
    del scenario.fleet.network.cut_until[cut]
    scenario.finish()
    assert scenario.decode.alive


def test_a_quarantine_that_never_ends_drains_its_own_worker():
    scenario = Scenario()
    scenario.decode.ranks[1].pending_faults.append("hang")
    assert scenario.answer().ending.code == Code.KV_TRANSFER_TIMEOUT
    scenario.finish()
    assert scenario.decode.exit[1].startswith("QuarantineExpired")


def evicted_to_the_host(scenario):
    first = scenario.answer(30, max_tokens=2)
    scenario.answer(60, max_tokens=2)
    assert scenario.blocks("host").cached >= 7
    return first.prompt


@pytest.mark.parametrize(("pending_faults", "read_from"), [([], 28), (["fail_copy"], 0)])
def test_a_restore_counts_only_if_it_succeeded_on_every_rank(pending_faults, read_from):
    scenario = Scenario(decode=WIDE | {"hostCacheTokens": 128})
    prompt = evicted_to_the_host(scenario)
    scenario.decode.ranks[2].pending_faults += pending_faults
    chunks = len(scenario.sent_to_decode(messages.Chunk))
    assert scenario.answer(prompt).ending == "length"
    assert scenario.sent_to_decode(messages.Chunk)[chunks].start == read_from
    scenario.finish()


def test_an_abort_frees_nothing_while_one_rank_is_still_restoring():
    scenario = Scenario(decode=WIDE | {"hostCacheTokens": 128})
    prompt = evicted_to_the_host(scenario)
    scenario.decode.ranks[2].freeze()
    client = scenario.ask(prompt)
    scenario.until(lambda: scenario.blocks("host").held)
    scenario.coordinator.cancel(client)
    scenario.until(lambda: not scenario.decode.core.serving.sequences.live)
    assert scenario.blocks().held and scenario.blocks("host").held
    scenario.decode.ranks[2].thaw()
    scenario.finish()
    assert scenario.decode.alive


def test_a_dead_prefill_worker_costs_one_retry_even_if_the_failed_read_is_heard_of_first():
    trial = search.Trial(search.prefill_dies, spec(routing={"maxRetries": 1}))
    while not trial.client.tokens:
        trial.take(trial.choices()[0])
    trial.take("fault")
    while channels := [name for name in trial.choices() if trial.prefill.name not in str(name)]:
        trial.take(channels[0])
    [request] = trial.coordinator.core.requests.live.values()
    assert request.first_failure.code is Code.KV_TRANSFER_FAILED
    while trial.choices():
        trial.take(trial.choices()[0])
    trial.finish()
    assert trial.client.ending == "length"


@pytest.mark.parametrize("slot", ["cached", "held"], ids=["copied", "still copying"])
def test_aborting_a_preempted_request_frees_its_host_copy(slot):
    scenario = Scenario(decode={"hostCacheTokens": 64}, kvCache={"prefixCaching": False})
    scenario.decode.ranks[0].slowness = 20
    clients = [scenario.ask(20, max_tokens=44), scenario.ask(20, max_tokens=44)]
    scenario.until(lambda: getattr(scenario.blocks("host"), slot))
    [waiting] = scenario.decode.core.serving.sequences.waiting
    scenario.coordinator.cancel(next(c for c in clients if c.prompt == waiting.data.prompt))
    scenario.until(
        lambda: waiting.state is SequenceState.ENDED and not scenario.blocks("host").held
    )
    assert scenario.blocks("host").free == 16
    scenario.finish()


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(("how", "cause"), [("freeze", "RankLost"), ("stall", "StepStalled")])
def test_one_stuck_rank_ends_its_whole_worker(role, how, cause):
    scenario = Scenario(timeouts={"transferSeconds": 5})
    worker = getattr(scenario, role)
    if how == "freeze":
        worker.ranks[1].freeze()
    else:
        worker.ranks[1].stalled = True
    assert scenario.answer().ending.code == Code.WORKER_LOST
    assert worker.exit[1].startswith(cause)
    scenario.finish()


def test_decode_may_have_more_ranks_than_there_are_kv_heads():
    scenario = Scenario(decode={"tensorParallel": 8}, kvCache={"verifyChecksums": True})
    assert scenario.answer().ending == "length"
    scenario.finish()


def test_a_slow_stage_at_high_concurrency_only_slows_things():
    pool = WIDE | {"kvCacheTokens": 256}
    scenario = Scenario(pool, pool, timeouts={"queueSeconds": 30})
    for rank in (*scenario.prefill.ranks[2:], *scenario.decode.ranks[:2]):
        rank.slowness = 8
    clients = [scenario.ask() for _ in range(40)]
    scenario.until(lambda: len(scenario.decode.core.serving.scheduler.steps_in_flight) == 2)
    scenario.finish()
    assert {client.ending for client in clients} == {"length"}


def test_an_abort_storm_on_a_full_pipelined_pool_leaves_nothing():
    scenario = Scenario(timeouts={"queueSeconds": 30})
    clients = [scenario.ask(20, max_tokens=30) for _ in range(60)]
    for client in clients[:45]:
        scenario.world.after(
            scenario.world.random.uniform(0.1, 3),
            scenario.world.outside,
            scenario.coordinator.cancel,
            client,
        )
    scenario.until(lambda: scenario.blocks().held == scenario.blocks().total)
    scenario.finish()
    assert sum(client.ending == "cancelled" for client in clients) > 30
    assert {client.ending for client in clients[45:]} == {"length"}


def test_two_coordinators_cannot_deadlock_pools_that_hold_one_request():
    world = World(0)
    pool = {"kvCacheTokens": 32, "replicas": 2}
    fleet = Fleet(world, spec(pool, pool), coordinators=2).start()
    clients = [Client(f"client-{n}", [n] * 24, Sampling(max_tokens=8)) for n in range(12)]
    for n, client in enumerate(clients):
        fleet.coordinators[n % 2].submit(client)
    assert world.run_until(lambda: any(w.core.serving.sequences.waiting for w in fleet.workers), 1)
    settle(fleet, clients)
    assert {client.ending for client in clients} == {"length"}


def test_a_long_prompt_is_not_starved_by_short_ones():
    scenario = Scenario({}, {})
    for n in range(100):
        scenario.world.after(n * 0.02, scenario.world.outside, scenario.ask, 4)
    scenario.until(lambda: len(scenario.clients) > 10)
    place, long = len(scenario.clients), scenario.ask(58, max_tokens=4)
    scenario.until(lambda: long.tokens)
    assert not any(
        client.tokens for client in scenario.clients[place + 1 :] if len(client.tokens) > 1
    )
    scenario.until(lambda: len(scenario.clients) > 100)
    scenario.finish()
    assert long.ending == "length"


def test_another_coordinators_short_prompts_do_not_starve_a_long_one():
    world = World(0)
    pool = {"kvCacheTokens": 256}
    fleet = Fleet(world, spec(pool, pool), coordinators=2).start()
    long = Client("long", [1] * 200, Sampling(max_tokens=4))

    def keep_asking(_=None):
        if long.ending is None:
            number = next(world.ids)
            sampling = Sampling(max_tokens=8 + number % 12)
            short = Client(f"short-{number}", [number % 50] * 4, sampling, keep_asking)
            world.after(0, world.outside, fleet.coordinators[1].submit, short)

    for _ in range(16):
        keep_asking()
    world.after(0.5, world.outside, fleet.coordinators[0].submit, long)
    settle(fleet, [long])
    assert long.ending == "length"


def test_a_cached_prefix_does_not_draw_a_request_to_a_worker_without_room():
    scenario = Scenario({}, {"replicas": 2})
    prefix = scenario.answer(24, max_tokens=2).prompt
    warm = next(
        w
        for w in scenario.fleet.role("decode")
        if w.core.serving.block_manager.device.counts().cached
    )
    # Something else keeps 8 of its 16 blocks. The prefix is 6 of the other 8.
    warm.core.serving.block_manager.device.take(-1, 8)
    warm.audit._tables[-1] = []
    scenario.world.run_until(lambda: False, 0.5)
    assert scenario.answer([*prefix, *range(12)], max_tokens=4).ending == "length"


def test_a_stream_under_way_resumes_even_without_a_prefill_pool():
    scenario = Scenario({}, {"replicas": 2}, routing={"maxRetries": 1})
    client = scenario.ask(max_tokens=45)
    scenario.until(lambda: len(client.tokens) > 2)
    scenario.fleet.apply(spec({"replicas": 0}, {"replicas": 2}))
    scenario.prefill.die(137)
    next(w for w in scenario.fleet.role("decode") if w.core.serving.sequences.live).die(137)
    scenario.until(lambda: client.ending)
    assert (client.ending, scenario.world.reached["event generating"]) == ("length", 1)


def test_beyond_the_queues_bound_a_refusal_is_immediate():
    scenario = Scenario({}, {}, coordinator={"maxQueuedRequests": 2})
    clients = [scenario.ask(50) for _ in range(5)]
    assert [client.ending and client.ending.code for client in clients] == [None] * 3 + [
        Code.OVERLOADED
    ] * 2
    scenario.finish()
    assert [client.ending for client in clients[:3]] == ["length"] * 3


def test_a_prompt_that_prefill_could_never_hold_is_refused_at_once():
    scenario = Scenario({"kvCacheTokens": 32}, {})
    assert scenario.ask(40).ending.code == Code.CONTEXT_LENGTH_EXCEEDED
    assert not scenario.sent_to_decode(messages.Reserve)


@pytest.mark.parametrize(("prefill", "prompt", "handoffs"), [(1, 8, 0), (1, 50, 1), (0, 50, 0)])
def test_adaptive_hands_over_only_when_that_pays(prefill, prompt, handoffs):
    world = World(0)
    fleet = Fleet(
        world, spec({"replicas": prefill}, routing={"disaggregation": "Adaptive"})
    ).start()
    client = Client("client", [7] * prompt, Sampling(max_tokens=4))
    fleet.coordinators[0].submit(client)
    settle(fleet, [client])
    assert (client.ending, world.reached["event committed"]) == ("length", handoffs)


@pytest.mark.parametrize(("decode_chunk", "on_decode"), [(32, 5), (4, 1)])
def test_adaptive_gives_decode_fewer_of_a_burst_the_slower_it_is(decode_chunk, on_decode):
    """A simulated step takes as long whatever it holds, so a worker is as fast as its chunk."""
    scenario = Scenario(
        {"kvCacheTokens": 2048, "maxBatchTokens": 32},
        {"kvCacheTokens": 2048, "maxBatchTokens": decode_chunk},
        routing={"disaggregation": "Adaptive"},
    )
    for timed_on_decode_and_on_prefill in 32, 64:
        scenario.answer(timed_on_decode_and_on_prefill, max_tokens=2)
    scenario.world.run_until(lambda: False, 1)
    burst = [scenario.ask(60, max_tokens=2) for _ in range(12)]
    scenario.until(lambda: all(client.ending == "length" for client in burst))
    assert len(scenario.sent_to_decode(messages.Generate)) - 1 == on_decode
