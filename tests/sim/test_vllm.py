"""The adapter's core under random faults, with the production coordinator and planner."""

import re
from collections import Counter

import pytest
from msgspec.structs import replace

from pd_engine.coordinator.handoff import Handoffs
from pd_engine.protocol.errors import Code
from pd_engine.protocol.messages import Chunk
from pd_engine.protocol.sampling import Sampling
from pd_engine.vllm.serving import VllmServing
from pd_operator.api.names import ROLES
from tests.sim import faults, model
from tests.sim.coordinator import Client
from tests.sim.fleet import Fleet, spec
from tests.sim.run import settle
from tests.sim.vllm import LEASE_SECONDS, VllmWorker
from tests.sim.world import Violation, World, require

PAST_THE_LEASE = LEASE_SECONDS + 1


def vllm_of(run, role=None):
    workers = [w for w in run.fleet.workers if isinstance(w, VllmWorker) and role in (None, w.role)]
    return faults._any(run, workers)


def kill_vllm(run):
    vllm_of(run).ranks[0].alive = False


def freeze(run):
    worker = vllm_of(run)
    victims = run.random.choice([[worker], worker.ranks, [worker, *worker.ranks]])
    faults._freeze(run, victims, run.random.choice([0.3, 3, PAST_THE_LEASE]))


def hold_up_decode(run):
    """vLLM reads after the lease, and its adapter wakes only when it has generated."""
    worker = vllm_of(run, "decode")
    worker.ranks[0].read_seconds = PAST_THE_LEASE
    faults._later(run, 0.5, setattr, worker.ranks[0], "read_seconds", 0.005)
    faults._later(run, 0.4, faults._freeze, run, [worker], PAST_THE_LEASE + 1)


def hold_up_the_coordinator(run):
    faults._freeze(run, run.fleet.coordinators[:1], PAST_THE_LEASE)


def stall(run):
    vllm_of(run).ranks[0].stalled = True


def change_engine(run):
    faults._edit(run, "engine", name="Native")


cancel, scale, evict = (faults.FAULTS[name][0] for name in ("cancel", "scale", "evict"))
SWITCHES = [faults.FAULTS[name][0] for name in ("switch_role", "trade_roles")]
HARMLESS = [cancel, scale, *SWITCHES, change_engine]
HARMFUL = [evict, kill_vllm, freeze, hold_up_decode, hold_up_the_coordinator, stall]


class Run:
    def __init__(self, seed, kinds):
        self.world = World(seed)
        self.random = choose = self.world.random
        pool = {"kvCacheTokens": choose.choice([32, 64]), "maxBatchRequests": choose.choice([2, 8])}
        manifest = spec(
            *(pool | {"replicas": choose.choice([1, 2])} for _ in range(2)),
            engine={"name": "Vllm"},
            roleSwitching=True,
            kvCache={"prefixCaching": choose.random() < 0.8},
            routing={
                "maxRetries": choose.choice([0, 2]),
                "disaggregation": "Adaptive" if choose.random() < 0.15 else "Always",
            },
            # With patient timers, only the lease's own rules stand between a pause and wrong KV.
            timeouts=choose.choice(
                [{}, {"peerSeconds": 20, "stallSeconds": 20, "queueSeconds": 25}]
            ),
        )
        self.fleet = Fleet(self.world, manifest, choose.choice([1, 2]))
        self.faults = choose.choices(kinds, k=choose.randint(1, 3))
        self.clients, self.disturbed_until = [], 2
        self._prompts = [choose.choices(range(model.VOCABULARY), k=n) for n in (1, 8, 13, 20)]

    def ask(self):
        choose, name = self.random, f"client-{len(self.clients)}"
        sampling = Sampling(
            max_tokens=choose.choice([1, 2, 12]),
            stop_tokens=tuple(choose.sample(range(model.VOCABULARY), choose.choice([0, 4]))),
            frequency_penalty=choose.choice([0, 1]),
        )
        prompt = choose.choice(self._prompts)
        choices = [
            Client(f"{name}.{n}", prompt, sampling, key=(name, n))
            for n in range(choose.choice([1, 1, 3]))
        ]
        self.clients += choices
        choose.choice(self.fleet.coordinators).submit(*choices)

    def play(self):
        world, choose = self.world, self.random
        self.fleet.start()
        self.disturbed_until = world.now + 2
        arrivals = [choose.uniform(0, 1.5) for _ in range(8)]
        for seconds in arrivals:
            world.after(seconds, world.outside, self.ask)
        for fault in self.faults:
            world.after(
                choose.choice(arrivals) + choose.expovariate(60), world.outside, self._inject, fault
            )
        try:
            world.run_until(lambda: world.now > self.disturbed_until, 60)
            for worker in self.fleet.workers:
                if getattr(worker.ranks[0], "stalled", False) and not worker.ranks[0].was_ignored:
                    worker.ranks[0].stalled = False  # Nothing that it was sent could have shown it.
            settle(self.fleet, self.clients)
            self._check_endings()
            self.clients = [
                Client(f"last-{n}", p, Sampling(max_tokens=4)) for n, p in enumerate(self._prompts)
            ]
            self.fleet.coordinators[0].submit(*self.clients)
            settle(self.fleet, self.clients)
            require({c.ending for c in self.clients} == {"length"}, "the fleet does not serve")
        except Violation as error:
            error.add_note(world.format_timeline(last=60))
            raise
        return world.reached

    def _inject(self, fault):
        try:
            fault(self)
        except faults.NoTarget:
            return

    def _check_endings(self):
        harmed = any(fault in HARMFUL for fault in self.faults)
        allowed = faults.LOST if harmed else [Code.NO_CAPACITY]
        for client in self.clients:
            code = getattr(client.ending, "code", None)
            require(code in (None, *allowed), "no injected fault explains {}", client.ending)
        if not harmed and change_engine not in self.faults and scale not in self.faults:
            left = [w.name for w in self.fleet.workers if w.ranks[0].exports]
            require(not left, "exports are left to their leases on {}", left)


def test_the_invariants_hold():
    reached = Counter()
    for seed in range(200):
        reached += Run(seed, HARMLESS + HARMFUL if seed % 3 else [cancel]).play()
    wanted = ["late read", "export released unread", "event retried", "exit StepStalled"]
    assert [what for what in [*wanted, "ending kv_transfer_timeout"] if not reached[what]] == []


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_they_hold_on_many_seeds():
    for seed in range(200, 5000):
        Run(seed, HARMLESS + HARMFUL).play()


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_a_ticket_that_a_paused_coordinator_held_spoils_no_other_request(seconds):
    """Another coordinator brings the same prompt, before decode can learn that it read too late."""
    world, prompt = World(1), list(range(1, 14))
    patient = {"peerSeconds": 20, "stallSeconds": 20, "queueSeconds": 25}
    fleet = Fleet(world, spec(engine={"name": "Vllm"}, timeouts=patient), 2).start()
    (paused, other), [prefill], [decode] = fleet.coordinators, *map(fleet.role, ROLES)
    late, timely = (Client(name, prompt, Sampling(max_tokens=4)) for name in ("late", "timely"))

    def pause(seconds):
        paused.freeze()
        world.after(seconds, world.outside, paused.thaw)

    def when(condition, action):
        action() if condition() else world.after(0.001, world.outside, when, condition, action)

    def hold_the_ticket():
        pause(PAST_THE_LEASE)
        world.after(PAST_THE_LEASE + seconds, world.outside, other.submit, timely)
        when(lambda: decode.core.serving._reading, lambda: pause(0.2))

    other.submit(first := Client("first", [3, 2], Sampling(max_tokens=2)))
    settle(fleet, [first])
    paused.submit(late)
    when(lambda: prefill.core.serving.jobs, hold_the_ticket)
    world.run_until(lambda: late.ending and timely.ending, 12)
    assert world.reached["late read"] and timely.ending == "length"


def test_a_worker_offers_no_more_places_than_vllm_runs():
    pool = {"maxBatchTokens": 4, "maxBatchRequests": 8}
    fleet = Fleet(World(1), spec(pool, pool, engine={"name": "Vllm"}), 1).start()
    assert {worker.core.serving.offer.max_sequences for worker in fleet.workers} == {4}


def no_lease(real, self, job, chunk, now):
    real(
        self, job, replace(chunk, ticket=replace(chunk.ticket, seconds=1e9, lease_seconds=2e9)), now
    )


def keeps_its_salt(real, self, **how):
    real(self, **how)
    self._epoch = 0


def drops_late_tickets(real, self, worker, message, now):
    if (
        not isinstance(message, Chunk)
        or self.attempts[message.attempt].request.attempt == message.attempt
    ):
        real(self, worker, message, now)


@pytest.mark.parametrize(
    ("owner", "method", "bug", "kinds", "complaint"),
    [
        (VllmServing, "_read", no_lease, [hold_up_decode], "got .*, not"),
        (VllmServing, "_distrust_cache", keeps_its_salt, [hold_up_decode], "got .*, not"),
        (Handoffs, "received", drops_late_tickets, [cancel], "left to their leases"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_simulator_catches(monkeypatch, owner, method, bug, kinds, complaint):
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **more: bug(real, *args, **more))
    with pytest.raises(Violation) as caught:
        for seed in range(500):
            Run(seed, kinds).play()
    assert re.search(complaint, str(caught.value))
    monkeypatch.undo()
    Run(seed, kinds).play()
