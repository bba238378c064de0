"""One seeded life of a PDCluster: storms of edits, faults, stale reads and operator deaths.

A calm follows each storm, in which the fleet must reach its spec with no help. A later edit or fault
would hide a deadlock by breaking it, so the calm mends only what no planner could get past.
"""

import random
from collections import Counter

from pd_operator.api.names import ROLES
from pd_operator.plan.actions import CreateWorker
from tests.support import planner_rules as rules
from tests.support.world import World

STORMS = 3
AMPLE = 100
ROLLOUTS = [
    {"maxSurge": None, "maxUnavailable": None},
    {"maxSurge": None, "maxUnavailable": None},
    {"maxSurge": None, "maxUnavailable": None},
    {"maxSurge": 0, "maxUnavailable": 1},
    {"maxSurge": 2, "maxUnavailable": 0},
    {"maxSurge": 1, "maxUnavailable": 1},
    {"maxSurge": "50%", "maxUnavailable": "25%"},
]


class Run:
    def __init__(self, seed):
        self.random = random.Random(seed)
        rollout = self.random.choice([None, *ROLLOUTS])
        spec = {role: self._pool(rollout) for role in ROLES}
        self.world = World(spec | self._routing() | {"timeouts": {"startupSeconds": 120}})
        self.reached = Counter()
        self._forget()

    def play(self):
        if self.random.random() < 0.8:
            self._converge()
        for _ in range(STORMS):
            self._storm()
            self._calm()
        self.reached.update(event.reason for event in self.world.events)
        self.reached["gave way"] += any("needs the room" in e.message for e in self.world.events)
        return self.reached

    def _storm(self):
        """Each has only some kinds of trouble, so that rare runs of one kind come up."""
        world, chance, pick = self.world, self.random.random, self.random.choice
        others = [self._breakage, self._size, self._shape, self._tuning, self._pause, self._routing]
        kinds = [self._model, *self.random.sample(others, pick([0, 0, 1, 1, 2, len(others)]))]
        edits = self.random.choices(kinds, k=pick([2, 2, 3, 8]))
        faults = [world.evict, world.vanish, world.crash, world.freeze]
        fault_rate = pick([0, 0, 0.05, 0.15])
        world.slots = pick([AMPLE, AMPLE, self._pods_needed(), self._pods_needed() + 1, 6])
        world.edit(edits.pop()())
        while edits or chance() > 0.3:
            # An edit does most harm when it finds the last one half done.
            if edits and chance() < (0.4 if len(world.pairs()) > 1 else 0.08):
                world.edit(edits.pop()())
            if chance() < fault_rate and world.pods:
                fault = pick(faults)
                fault(pick(list(world.pods.values())))
                self.reached[fault.__name__] += 1
            if chance() < (fault_rate / 3 if world.answering else 0.3):
                world.answering = not world.answering
            world.tick(pick([0, 1, 1, 2, 3, 10]))
            self._reconcile(faulty=fault_rate > 0)

    # The edits.

    def _pool(self, rollout=None):
        return {
            "replicas": self.random.choice([1, 1, 2, 2, 3, 4]),
            "rollout": rollout or self.random.choice(ROLLOUTS),
            "tensorParallel": 2,
            "podsPerReplica": self.random.choice([1, 1, 1, 2]),
        }

    def _model(self):
        others = [name for name in "abcd" if name != self.world.stored.spec.model.name]
        return {"model": {"name": self.random.choice(others)}}

    def _breakage(self):
        images = [{"image": image} for image in (None, "other", "missing")]
        return self.random.choice([*images, {"model": {"name": "crashes"}}])

    def _size(self):
        role, replicas = self.random.choice(ROLES), self.random.choice([0, 0, 1, 2, 3, 5])
        if self.random.random() < 0.3:
            self.world.pool_replicas[role] = replicas
            replicas = self.random.choice([None, None, 2])
        return {role: {"replicas": replicas}}

    def _shape(self):
        return {self.random.choice(ROLES): self._pool()}

    def _tuning(self):
        return {self.random.choice(ROLES): {"maxBatchTokens": self.random.choice([None, 64, 128])}}

    def _pause(self):
        return {"rollout": {"paused": not self.world.stored.spec.rollout.paused}}

    def _routing(self):
        return {"routing": {"disaggregation": self.random.choice(["Always", "Always", "Adaptive"])}}

    # The operator.

    def _forget(self):
        """A new operator lists everything afresh."""
        self._stored_views, self._pod_views = [], []

    def _lagging(self, views, newest, faulty):
        views.append(newest)
        del views[
            : self.random.randrange(len(views)) if faulty and self.random.random() < 0.5 else -1
        ]
        self.reached["stale read"] += len(views) > 1
        return views[0]

    def _reconcile(self, faulty=False):
        world = self.world
        stored = self._lagging(self._stored_views, world.stored, faulty)
        pods = self._lagging(self._pod_views, list(world.pods.values()), faulty)
        status, before = world.status, rules.available(world)
        actions = world.decide(stored, pods)
        after = rules.available(world)
        if world.answering:
            rules.check_availability(world, before, after)
        if world.stored.spec.rollout.paused:
            rules.check_pause(world, status)
        self.reached["retired a serving worker"] += after != before
        for action in actions:
            if faulty and self.random.random() < 0.05:
                self.reached["operator killed"] += 1
                self._forget()
                return
            world.act(action)
            if isinstance(action, CreateWorker):
                rules.check_surge(world, action.blueprint.role)

    # The calm.

    def _calm(self):
        world, spec = self.world, self.world.stored.spec
        world.answering = True
        if spec.model.name == "crashes":
            world.edit(self._model())
        if spec.image == "missing":
            world.edit({"image": None})
        if spec.rollout.paused:
            if not rules.holds_a_broken_revision(world):
                self._hold()
            world.edit(self._pause())
        self._reconcile()
        cramped = world.slots < AMPLE and rules.can_roll_with_no_spare(world)
        world.slots = self._pods_needed() + self.random.choice([0, 0, 1]) if cramped else AMPLE
        self._converge()
        self.reached["no spare capacity"] += cramped
        self.reached["zero replicas"] += any(not world.pods_of(role) for role in ROLES)
        self.reached[spec.routing.disaggregation] += 1

    def _hold(self):
        """A paused fleet is healed and scaled, and then comes to rest."""
        world = self.world
        slots, world.slots = world.slots, AMPLE
        self._reconcile()
        self._run_until(lambda: rules.is_whole(world))
        assert rules.is_whole(world), f"never whole: {world.status.to_json()}"
        self._check_rest()
        world.slots = slots

    def _pods_needed(self):
        """For every worker, were all as wide as its pool's widest."""
        world, needed = self.world, 0
        for role in ROLES:
            pool = world.status.pool(role)
            widths = [
                world.stored.spec.pool(role).pods_per_replica,
                *(w.pods for w in pool.workers),
            ]
            needed += pool.desired_replicas * max(widths)
        return needed

    def _converge(self):
        self._run_until(lambda: self.world.status.holds("Ready"))
        rules.check_as_specified(self.world)
        self._check_rest()

    def _run_until(self, done):
        world, idle = self.world, 0
        for _ in range(400):
            writes = world.writes
            world.tick(3 if idle < 3 else 13)
            self._reconcile()
            idle = idle + 1 if world.writes == writes else 0
            if done():
                return

    def _check_rest(self):
        world = self.world
        world.reconcile()
        writes = world.writes
        world.run(600, step=300)
        assert world.writes == writes, "a settled fleet was written to"


class SwitchingRun(Run):
    """The pools begin equal and with `roleSwitching`, and their sizes often change together."""

    def __init__(self, seed):
        super().__init__(seed)
        span = {"podsPerReplica": self.world.stored.spec.prefill.pods_per_replica}
        self.world.edit({"roleSwitching": True, "decode": span})

    def _model(self):
        is_broken = self.world.stored.spec.model.name == "crashes"
        if is_broken or self.random.random() < 0.3:
            return super()._model()
        prefill = self.random.randint(1, 3)
        return {"prefill": {"replicas": prefill}, "decode": {"replicas": 4 - prefill}}
