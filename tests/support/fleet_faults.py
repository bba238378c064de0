"""A fleet with every link in the test's hands, and what must be true after any fault.

A scenario proves that its fault fired at the moment it meant by waiting for a trap or a held relay,
never for time to pass. `scenario` then checks the rest: nothing is left held, no other worker has
died, and a request that nearly fills the pool gets the reference's answer.
"""

import contextlib
import itertools
import os
import random
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from pd_engine.protocol.messages import Generate, Offer, Reply, ReplyOutcome, Reserve, Tokens
from pd_engine.protocol.sampling import Sampling, SequenceData
from tests.support import reference
from tests.support.checkpoints import tiny_llama
from tests.support.fleet import Fleet, running_fleet
from tests.support.fleet_waiting import until
from tests.support.relay import Relay
from tests.support.relay_endpoints import data_port, rerouted
from tests.support.relay_tap import Tap

BLOCK, POOL_TOKENS, CHUNK_TOKENS = 16, 1024, 128
SMALL_POOLS = {
    "block_size": BLOCK,
    "kv_cache_tokens": POOL_TOKENS,
    "max_batch_tokens": CHUNK_TOKENS,
    "queue_seconds": 240,
}

_seeds = defaultdict(itertools.count)
_injected_attempts = itertools.count(10**9)


def new_prompt(length):
    """It shares no block with any other, so no cache can hide a fault.

    Each test counts its own, so that it gets the same prompts whatever ran before it.
    """
    test = os.environ.get("PYTEST_CURRENT_TEST")
    return reference.random_prompt(length, seed=f"{test} {next(_seeds[test])}")


class TappedFleet(Fleet):
    """Each worker has a `tap` on its session, and each prefill worker `relays`, one for each rank."""

    def __init__(self, **settings):
        super().__init__(**SMALL_POOLS | {"secret": ""} | settings)
        self._relays = contextlib.ExitStack()

    def __exit__(self, *failure):
        super().__exit__(*failure)
        self._relays.close()

    def start_worker(self, role, name=None, **settings):
        tap, relays = self._relays.enter_context(Tap(self.link_port)), []
        if role == "prefill":
            tap.up.prepare = lambda message: self._through_relays(message, relays)
        worker = super().start_worker(role, name, **settings | {"coordinators": tap.address})
        worker.tap, worker.relays = tap, relays
        return worker

    def heal(self):
        for worker in self.workers.values():
            worker.thaw()
            for relay in (worker.tap, *worker.relays):
                relay.heal()

    def blocks(self, worker):
        return self.view(worker)["blocks"]

    def wait_lost(self, worker):
        until(lambda: self.view(worker)["state"] == "Lost")
        return self.view(worker)["lostReason"]

    def last_attempt(self):
        return self.decode.tap.down.seen(Reserve)[-1].attempt

    def stall_transfer(self, rank=0, length=400, **parameters):
        """Returns a call whose KV stopped crossing in mid-block, after its token 1 was delivered."""
        lane = self.prefill.relays[rank].down
        lane.hold(after=50_000)
        call = self.send(new_prompt(length), 8, **parameters).wait_for_tokens(1)
        until(lambda: lane.waiting)
        return call

    def submit_to(self, worker, prompt, max_tokens):
        """Has the worker compute an answer alone, as a second coordinator could ask it to."""
        attempt = next(_injected_attempts)
        worker.tap.down.inject(
            Generate(attempt, SequenceData(prompt, [], Sampling(max_tokens=max_tokens)))
        )
        return attempt

    def reply_to(self, worker, attempt):
        return until(lambda: worker.tap.up.seen(Reply, attempt), every=0.002)[0]

    def assert_computes(self, worker, prompt, max_tokens):
        attempt = self.submit_to(worker, prompt, max_tokens)
        assert self.reply_to(worker, attempt).outcome is ReplyOutcome.DONE
        samples = [pair for message in worker.tap.up.seen(Tokens) for pair in message.samples]
        tokens = [sample.token for owner, sample in samples if owner == attempt]
        assert len(tokens) == max_tokens
        reference.assert_greedy(self.model, prompt, tokens)

    def catch_up(self, worker):
        """Returns once the leader has handled all that it was sent, and its answers have been seen."""
        for _ in range(
            2
        ):  # The first reply can leave in one batch with those answers, ahead of them.
            assert (
                self.reply_to(worker, self.submit_to(worker, [], 1)).outcome is ReplyOutcome.FAILED
            )

    def _through_relays(self, message, relays):
        if not isinstance(message, Offer):
            return message
        endpoints = []
        for rank, endpoint in enumerate(message.source.endpoints):
            port = data_port(endpoint, message.rank_pids[rank])
            if rank == len(relays):
                relays.append(self._relays.enter_context(Relay(port, spare_target=True)))
            endpoints.append(rerouted(endpoint, port, relays[rank].port))
        return replace(message, source=replace(message.source, endpoints=endpoints))


@contextlib.contextmanager
def tapped_fleet(**settings):
    # Loaded later, the reference would keep the taps from forwarding heartbeats. With several threads,
    # it would spin at their barriers while the fleet has the cores.
    import torch

    reference.load(str(tiny_llama()))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with running_fleet(kind=TappedFleet, **settings) as fleet:
            yield fleet
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def scenario(fleet):
    """Lends a shared fleet to one test, first replacing whatever an earlier failure left dead."""
    if not fleet.coordinator.alive:
        fleet.start_coordinator()
    for worker in list(fleet.workers.values()):
        if not worker.alive:
            fleet.restart(worker)
    fleet.wait_ready()
    for worker in fleet.workers.values():
        worker.tap.up.log.clear()
        worker.tap.down.log.clear()
    yield fleet
    fleet.heal()
    assert_sound(fleet)


def assert_sound(fleet):
    fleet.wait_ready(*fleet.workers.values())
    fleet.assert_settled()
    assert_right(fleet, fleet.complete(new_prompt(fleet.settings["kv_cache_tokens"] - BLOCK), 4))
    fleet.assert_settled()


def assert_right(fleet, answer):
    assert_ended(fleet, answer, "ok")


def assert_ended(fleet, answer, *codes):
    """It ended in one of these ways, and whatever tokens it had by then are the reference's."""
    assert answer.code in codes, answer
    if answer.code == "ok":
        assert answer.finish_reason == "length"
        assert answer.usage["prompt_tokens"] == len(answer.prompt)
        assert answer.usage["completion_tokens"] == len(answer.tokens) == answer.max_tokens
    if answer.tokens:
        reference.assert_greedy(fleet.model, answer.prompt, answer.tokens)


def storm(fleet, requests, longest_prompt, max_tokens):
    """Eight clients at once. Two in three leave: some at once, the rest after some of their tokens."""

    def client(number):
        chance = random.Random(number)
        call = fleet.send(
            new_prompt(chance.randrange(longest_prompt // 2, longest_prompt)), max_tokens
        )
        if number % 3 == 1:
            call.wait_for_tokens(chance.randrange(1, max_tokens // 2))
        return call.cancel() if number % 3 else call.result()

    cancelled = fleet.metric("requests_total", code="cancelled")
    with ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(client, range(requests)))
    for number, answer in enumerate(answers):
        assert_ended(fleet, answer, "ok", *["broken"] * bool(number % 3))
    until(lambda: fleet.metric("requests_total", code="cancelled") > cancelled)
    fleet.assert_settled()
    assert any(reply.outcome is ReplyOutcome.ABORTED for reply in fleet.decode.tap.up.seen(Reply))


@contextlib.contextmanager
def steady_load(fleet, clients=3):
    """Yields the list that the answers are added to."""
    answers, stop = [], threading.Event()

    def client():
        while not stop.wait(0.05):
            with contextlib.suppress(ConnectionError):  # No coordinator is listening just now.
                answers.append(fleet.send(new_prompt(150), 16).result())

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
    for each in running:
        each.result()
