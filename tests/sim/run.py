"""One seed's run: a random fleet, random clients and random faults, followed by the final checks."""

from msgspec.structs import replace

from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.sampling import Sampling
from pd_engine.protocol.tenant import Caller, Tenant
from tests.sim import model
from tests.sim.coordinator import Client
from tests.sim.faults import FAULTS, NoTarget
from tests.sim.fleet import Fleet, spec
from tests.sim.world import Violation, World, require

BUSY_SECONDS = 1.5
ANSWER_SECONDS = 60
"""Counted from the last fault. Each of three attempts may wait `queueSeconds` in three queues."""
SHAPES = [(1, 1), (1, 1), (1, 1), (2, 1), (1, 2), (4, 1), (2, 2)]
CHOICES = [1, 1, 1, 1, 1, 2, 5]
CALLERS = [Caller(), Caller(Tenant("heavy", 3)), Caller(Tenant("batch", 1, 10), 10)]


def random_spec(random):
    def pool():
        tensor, pipeline = random.choice(SHAPES)
        return {
            "replicas": random.choice([1, 1, 2]),
            "tensorParallel": tensor,
            "pipelineParallel": pipeline,
            "kvCacheTokens": random.choice([32, 40, 64]),
            "hostCacheTokens": random.choice([0, 16, 96]),
            "maxBatchTokens": random.choice([5, 16, 64]),
            "maxBatchRequests": random.choice([2, 8]),
        }

    prefill, decode, switching = pool(), pool(), random.random() < 0.4
    return spec(
        prefill,
        prefill | {"replicas": random.choice([1, 2])} if switching else decode,
        roleSwitching=switching,
        kvCache={"prefixCaching": random.random() < 0.7, "verifyChecksums": random.random() < 0.3},
        routing={
            "maxRetries": random.choice([0, 0, 2]),
            "disaggregation": "Adaptive" if random.random() < 0.15 else "Always",
        },
        coordinator={"maxQueuedRequests": random.choice([4, 100, 100])},
        speculation={
            "method": random.choice(["None", "None", "Ngram", "Draft"]),
            "maxTokens": random.choice([1, 4, 9]),
            "draftModel": "draft",
        },
    )


def settle(fleet, clients):
    """Requires that every client is answered, that the fleet heals, and that nothing stays held."""
    world = fleet.world
    answered = world.run_until(lambda: all(client.ending for client in clients), ANSWER_SECONDS)
    require(answered, "no answer for {}", [c.name for c in clients if c.ending is None])
    if not world.run_until(lambda: fleet.is_ready() and not leftovers(fleet), ANSWER_SECONDS):
        for worker in fleet.workers:
            worker.audit.at_rest()
        raise Violation(f"the fleet did not come to rest: {leftovers(fleet) or fleet.status}")
    for worker in fleet.workers:
        worker.audit.at_rest()


def leftovers(fleet):
    left = []
    for worker in fleet.workers:
        if serving := worker.core.serving:
            tiers = serving.block_manager.device.counts(), serving.block_manager.host.counts()
            left += [(worker.name, tier) for tier in tiers if tier.held or tier.quarantined]
            left += [(worker.name, "shares", key) for key in serving.block_manager._shared]
            left += [(rank.name, "sequences") for rank in worker.ranks if rank.sequences]
    for coordinator in fleet.coordinators:
        left += [(coordinator.name, attempt) for attempt in coordinator.core.handoffs.attempts]
        left += [(coordinator.name, choice.key) for choice in coordinator.core.requests.shared.of]
        for known in coordinator.core.membership.workers.values():
            left += [(coordinator.name, known.name, *known.routes)] * bool(
                known.routes or known.open_transfers
            )
    return left


def fill_the_pool(fleet):
    """Shows that the blocks which the ledger calls available really are."""
    tokens = min(fleet.spec.prefill.kv_cache_tokens, fleet.spec.decode.kv_cache_tokens)
    prompt = [fleet.world.random.randrange(model.VOCABULARY) for _ in range(tokens - 3)]
    client = Client(f"last-{next(fleet.world.ids)}", prompt, Sampling(max_tokens=3))
    fleet.coordinators[0].submit(client)
    settle(fleet, [client])
    require(client.ending == "length", "a request that fills the pool got {}", client.ending)


class Run:
    def __init__(self, seed, faults=FAULTS):
        self.seed = seed
        self.world = World(seed)
        self.random = self.world.random
        self.fleet = Fleet(self.world, random_spec(self.random), self.random.choice([1, 1, 2]))
        self.fleet.first_release_share = self.random.choice([0, 0, 0.5])
        self.clients = []
        self.disturbed_until = 0
        self._faults = list(faults)
        self._allowed_errors = {Code.OVERLOADED}

    def play(self):
        """Returns how often each situation came up. A failure carries the seed and the timeline."""
        try:
            self._play()
        except Exception as error:
            error.add_note(f"seed {self.seed}; replay: python -m tests.sim {self.seed}")
            error.add_note(self.world.format_timeline(last=60))
            raise
        return self.world.reached

    def ask(self, longest=False, valid=True):
        random = self.random
        length = random.randint(20, 26) if longest else random.randint(1, 22)
        earlier = random.choice(self.clients) if self.clients and random.random() < 0.6 else None
        prompt = (earlier.prompt + earlier.tokens)[:length] if earlier else []
        prompt = [token % model.VOCABULARY for token in prompt]
        prompt += [random.randrange(model.VOCABULARY) for _ in range(length - len(prompt))]
        if not valid:
            prompt[-1] = model.VOCABULARY
        sampling = Sampling(
            max_tokens=random.choice([1, 2, 5, 32 - length, 32 - length]),
            stop_tokens=tuple(random.sample(range(model.VOCABULARY), random.choice([0, 4]))),
            seed=random.randrange(4),
            grammar=f"grammar {prompt[0] % 3}" if length % 4 == 0 else None,
        )
        caller = CALLERS[sum(prompt) % len(CALLERS)]
        name = f"client-{len(self.clients)}"
        choices = [
            Client(f"{name}.{n}", prompt, replace(sampling, choice=n), caller=caller, key=(name, n))
            for n in range(random.choice(CHOICES))
        ]
        coordinator = random.choice(self.fleet.coordinators)
        if coordinator.alive:
            self.clients += choices
            coordinator.submit(*choices)

    def _play(self):
        world, random = self.world, self.random
        self.fleet.start()
        self.disturbed_until = world.now + BUSY_SECONDS
        arrivals = [
            random.uniform(0, BUSY_SECONDS) ** 2 / BUSY_SECONDS for _ in range(random.randint(3, 9))
        ]
        for seconds in arrivals:
            world.after(seconds, world.outside, self.ask)
        # Most faults come just after a request arrives, so that they hit its handoff.
        for _ in range(random.randint(1, 4)):
            seconds = min(random.choice(arrivals) + random.expovariate(20), BUSY_SECONDS)
            world.after(seconds, world.outside, self._inject, random.choice(self._faults))
        world.run_until(lambda: world.now > self.disturbed_until, 60)
        settle(self.fleet, self.clients)
        for client in self.clients:
            if isinstance(client.ending, Failure):
                require(
                    client.ending.code in self._allowed_errors,
                    "no injected fault explains {}",
                    client.ending,
                )
        self._clear_pending_faults()
        settle(self.fleet, [])
        fill_the_pool(self.fleet)
        for worker in self.fleet.all_workers.values():
            world.reached["preemption"] += (
                worker.core.serving.sequences.preemptions if worker.core.serving else 0
            )

    def _inject(self, name):
        inject, allowed_errors = FAULTS[name]
        states = [
            f"attempt {attempt.state.name}"
            for coordinator in self.fleet.coordinators
            for attempt in coordinator.core.handoffs.attempts.values()
        ] + [
            f"sequence {sequence.kind.name} {sequence.state.name}"
            for worker in self.fleet.workers
            if worker.core.serving
            for sequence in worker.core.serving.sequences.live.values()
        ]
        self.world.outside.log("FAULT", name)
        try:
            inject(self)
        except NoTarget:
            return
        self._allowed_errors.update(allowed_errors)
        self.world.reached.update(
            [f"fault {name}", *(f"fault during {state}" for state in set(states))]
        )

    def _clear_pending_faults(self):
        """Removes the faults that were set up but never triggered, so the last request is spared."""
        self.fleet.network.interceptors.clear()
        for worker in self.fleet.workers:
            if any(rank.stalled for rank in worker.ranks):
                worker.die(137)
            for rank in worker.ranks:
                rank.pending_faults.clear()
        # If the last message of a session was lost, only the next heartbeat reveals it.
        self.world.run_until(lambda: False, 2)
