"""Virtual time, and processes that can be frozen and killed. One seed decides everything."""

import heapq
import itertools
import random
from collections import Counter


class Violation(AssertionError):
    """An invariant was broken."""


def require(holds, complaint, *details):
    if not holds:
        raise Violation(complaint.format(*details))


class Process:
    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.alive = True
        self.frozen_at = None
        self._missed = []

    @property
    def running(self):
        return self.alive and self.frozen_at is None

    def run(self, action, *args):
        if self.frozen_at is not None:
            self._missed.append((action, args))
        elif self.alive:
            action(*args)

    def freeze(self):
        if self.running:
            self.frozen_at = self.world.now

    def thaw(self):
        missed, self._missed, self.frozen_at = self._missed, [], None
        for action, args in missed:
            self.run(action, *args)

    def every(self, seconds, action):
        def again():
            self.world.after(seconds, self, again)
            action()

        self.world.after(seconds * self.world.random.random(), self, again)

    def log(self, *what):
        self.world.timeline.append((self.world.now, self.name, what))


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.timeline = []
        self.reached = Counter()
        self.ids = itertools.count(1)
        self.outside = Process(self, "outside")
        """Runs what no fault can stop: the clients, the operator, and the faults themselves."""
        self._events = []
        self._order = itertools.count()
        self._last_arrival = {}

    def after(self, seconds, process, action, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), process, action, args))

    def post(self, channel, seconds, process, action, *args):
        """Like `after`, but in order with all else that was posted on `channel`."""
        when = self._last_arrival[channel] = max(
            self.now + seconds, self._last_arrival.get(channel, 0)
        )
        heapq.heappush(self._events, (when, next(self._order), process, action, args))

    def jitter(self, typical):
        """Mostly near `typical`, and now and then twenty times that."""
        draw = self.random.random()
        return typical * (draw * 400 if draw < 0.05 else 2 * draw)

    def lags(self):
        """Whether a leader takes more events before it next advances its core."""
        return self.random.random() < 0.3

    def run_until(self, condition, seconds):
        """Returns whether the condition came to hold in time. It is looked at every virtual 50 ms."""
        deadline = self.now + seconds
        while not condition():
            if self.now >= deadline:
                return False
            pause = self.now + 0.05
            while self._events and self._events[0][0] <= pause:
                self.now, _, process, action, args = heapq.heappop(self._events)
                process.run(action, *args)
            self.now = pause
        return True

    def format_timeline(self, last=None):
        lines = self.timeline[-last:] if last else self.timeline
        return "\n".join(
            f"{when:9.4f} {who:<22} {' '.join(map(str, what))[:200]}" for when, who, what in lines
        )
