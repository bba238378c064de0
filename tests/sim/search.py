"""Tries every interleaving of one request with one fault.

Time is stopped, and at each point either any channel may deliver its next message or the fault may
be injected. Processes are deterministic, so two orders in which every process saw the same events
lead to the same state, and only one of them is followed. When nothing is left to deliver, time runs
again, and the fleet must come to rest.
"""

from collections import deque

from pd_engine.protocol.sampling import Sampling
from tests.sim.coordinator import Client
from tests.sim.fleet import Fleet, spec
from tests.sim.run import settle
from tests.sim.world import World


class SteeredWorld(World):
    channels = None
    """While set, nothing that is posted arrives until the search says so."""

    def post(self, channel, seconds, process, action, *args):
        if self.channels is None:
            super().post(channel, seconds, process, action, *args)
        else:
            self.channels.setdefault(channel, deque()).append((process, action, args))

    def lags(self):
        return False

    def steer(self):
        """Waits until no message is in flight, and from then on lets the search deliver them."""
        self.run_until(lambda: self.now > max(self._last_arrival.values()), 10)
        self.channels = {}


class Trial:
    """A fleet of one pair, with one request just submitted and one fault yet to be injected."""

    def __init__(self, fault, manifest):
        self.world = SteeredWorld(0)
        self.fleet = Fleet(self.world, manifest).start()
        self.coordinator = self.fleet.coordinators[0]
        [self.prefill], [self.decode] = self.fleet.role("prefill"), self.fleet.role("decode")
        self.client = Client("client", [1, 2, 3, 4, 5], Sampling(max_tokens=2))
        self._inject, self._affected = fault(self)
        self.histories = {}
        self.world.steer()
        self.coordinator.submit(self.client)

    def choices(self):
        channels = self.world.channels
        ready = [name for name, queue in channels.items() if queue and queue[0][0].alive]
        return ready + ["fault"] * (self._inject is not None)

    def histories_after(self, choice):
        observers = self._affected if choice == "fault" else [self.world.channels[choice][0][0]]
        return self.histories | {
            p.name: hash((self.histories.get(p.name), choice)) for p in observers
        }

    def take(self, choice):
        self.histories = self.histories_after(choice)
        if choice == "fault":
            self.world.outside.log("FAULT")
            inject, self._inject = self._inject, None
            inject()
        else:
            process, action, args = self.world.channels[choice].popleft()
            process.run(action, *args)

    def finish(self):
        self.world.channels = None
        if not self.coordinator.alive:
            self.fleet.coordinators[0] = self.fleet.new_coordinator()
        for rank in self.decode.ranks:
            rank.pending_faults.clear()
        settle(self.fleet, [self.client])


def search(fault, manifest=None):
    """Returns how many states there were, and how the request ended in each final state."""
    manifest = manifest or spec()
    seen, endings, paths = set(), [], [[]]
    while paths:
        path, trial = paths.pop(), Trial(fault, manifest)
        try:
            for choice in path:
                trial.take(choice)
            while choices := trial.choices():
                states = {frozenset(trial.histories_after(c).items()): c for c in choices}
                new = [choice for state, choice in states.items() if state not in seen]
                seen.update(states)
                if not new:
                    break
                paths += [[*path, choice] for choice in new[1:]]
                path = [*path, new[0]]
                trial.take(new[0])
            else:
                trial.finish()
                endings.append(getattr(trial.client.ending, "code", trial.client.ending))
        except Exception as error:
            error.add_note(f"after {path}\n{trial.world.format_timeline(last=60)}")
            raise
    return len(seen), endings


# Each fault returns a function that injects it, and the processes that can observe when it did.


def client_leaves(trial):
    return lambda: trial.coordinator.cancel(trial.client), [trial.coordinator]


def coordinator_dies(trial):
    return trial.coordinator.die, [trial.coordinator]


def prefill_dies(trial):
    prefill = trial.prefill
    return lambda: prefill.die(137), [prefill, *prefill.ranks, *trial.decode.ranks]


def decode_dies(trial):
    return lambda: trial.decode.die(137), [trial.decode, *trial.decode.ranks]


def prefill_drains(trial):
    return lambda: trial.fleet.evict(trial.prefill), [trial.prefill]


def decode_drains(trial):
    return lambda: trial.fleet.evict(trial.decode), [trial.decode]


def prefill_session_ends(trial):
    [end] = trial.prefill.ends.values()
    return lambda: end.close("reset"), [trial.prefill]


def decode_session_ends(trial):
    [end] = trial.decode.ends.values()
    return lambda: end.close("reset"), [trial.decode]


def read_fails(trial):
    rank = trial.decode.ranks[-1]
    return lambda: rank.pending_faults.append("fail"), [rank]


def read_times_out(trial):
    def inject():
        trial.decode.skew += trial.decode.settings.transfer_seconds + 0.01
        trial.decode.tick()

    return inject, [trial.decode]
