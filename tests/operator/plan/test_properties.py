"""Random edits, pod faults, stale reads and operator deaths, judged against what really exists.

A failure names its seed, and replays with `Run(seed).play()`.
"""

import math
import random
from collections import Counter

import pytest

from pd_operator.api.names import ROLES, other_role
from pd_operator.plan import pairing, rollout
from pd_operator.plan.actions import CreateWorker
from tests.support.world import World

ROLLOUTS = [
    {"maxSurge": None, "maxUnavailable": None},
    {"maxSurge": None, "maxUnavailable": None},
    {"maxSurge": 0, "maxUnavailable": 1},
    {"maxSurge": 2, "maxUnavailable": 0},
    {"maxSurge": 1, "maxUnavailable": 1},
    {"maxSurge": "50%", "maxUnavailable": "25%"},
]


def allowance(spec, status, role):
    """(surge, unavailable, whether the spec accepts downtime), worked out apart from the planner."""
    replicas, asked = status.pool(role).desired_replicas, spec.pool(role).rollout
    surge, unavailable = asked.max_surge, asked.max_unavailable
    if surge is None:
        return 1, int(status.pool(role).in_place), replicas == 0
    if isinstance(surge, str):
        surge, unavailable = math.ceil(replicas / 2), replicas // 4
    return surge, unavailable, unavailable >= replicas


class Run:
    def __init__(self, seed):
        self.random = random.Random(seed)
        pools = {role: self._pool() for role in ROLES}
        self.world = World(
            pools | {"timeouts": {"startupSeconds": 120}},
            slots=self.random.choice([6, 9, 100, 100]),
        )
        self.reached = Counter()
        self._forget()

    def play(self):
        world = self.world
        for _ in range(200):
            if self.random.random() < 0.07:
                self._edit()
            if self.random.random() < 0.06 and world.pods:
                fault = self.random.choice([world.evict, world.vanish, world.crash, world.freeze])
                fault(self.random.choice(list(world.pods.values())))
                self.reached[fault.__name__] += 1
            if self.random.random() < (0.02 if world.answering else 0.3):
                world.answering = not world.answering
            world.tick(self.random.choice([0, 1, 1, 2, 3, 10]))
            self._reconcile(faulty=True)
        self._converge()
        self.reached.update(event.reason for event in world.events)
        return self.reached

    def _pool(self):
        return {
            "replicas": self.random.choice([1, 1, 2, 3, 4]),
            "rollout": self.random.choice(ROLLOUTS),
            "tensorParallel": 2,
            "podsPerReplica": self.random.choice([1, 1, 2]),
        }

    def _edit(self):
        pick, role = self.random.choice, self.random.choice(ROLES)
        edits = [
            {role: {"replicas": pick([0, 1, 2, 3, 5, None])}},
            {role: {"maxBatchTokens": pick([None, 64, 128])}},
            {role: self._pool()},
            {"model": {"name": pick(["a", "b", "c", "crashes"])}},
            {"model": {"name": pick(["a", "b"])}},
            {"image": pick([None, None, "other", "missing"])},
            {"rollout": {"paused": pick([True, False, False])}},
        ]
        self.world.edit(pick(edits))
        if self.random.random() < 0.2:
            self.world.pool_replicas[role] = pick([1, 2, 4])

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

    def _reconcile(self, faulty):
        world = self.world
        stored = self._lagging(self._stored_views, world.stored, faulty)
        pods = self._lagging(self._pod_views, list(world.pods.values()), faulty)
        before = self._available()
        actions = world.decide(stored, pods)
        if world.answering:
            self._check_availability(before, self._available())
        for action in actions:
            if faulty and self.random.random() < 0.05:
                self.reached["operator killed"] += 1
                self._forget()
                return
            world.act(action)
            if isinstance(action, CreateWorker):
                self._check_surge(action.blueprint.role)

    def _available(self):
        """Workers that really serve beside a peer, and that the operator has not condemned."""
        world = self.world
        kept = {
            w.incarnation
            for role in ROLES
            for w in world.status.pool(role).workers
            if not w.leaving
        }
        serving = {r: [e for e in world.serving(r) if e.action.incarnation in kept] for r in ROLES}
        return {
            role: sum(
                any(peer.fingerprint == engine.fingerprint for peer in serving[other_role(role)])
                for engine in serving[role]
            )
            for role in ROLES
        }

    def _check_availability(self, before, after):
        spec, status = self.world.stored.spec, self.world.status
        allowed = {role: allowance(spec, status, role) for role in ROLES}
        if any(downtime for _, _, downtime in allowed.values()):
            return
        for role, (_, unavailable, _) in allowed.items():
            floor = max(status.pool(role).desired_replicas - unavailable, 1)
            assert after[role] >= min(before[role], floor), f"too few {role} workers are available"
            self.reached["retired a serving worker"] += after[role] < before[role]

    def _check_surge(self, role):
        world = self.world
        pods = world.pods_of(role)
        ending = {pod.incarnation for pod in pods if pod.terminating or pod.exit}
        whole = Counter(pod.incarnation for pod in pods)
        alive = {p.incarnation for p in pods if whole[p.incarnation] == p.count} - ending
        surge = allowance(world.stored.spec, world.status, role)[0]
        assert len(alive) <= world.status.pool(role).desired_replicas + surge, "beyond the surge"

    def _converge(self):
        world = self.world
        world.edit(
            {
                "model": {"name": self.random.choice("ab")},
                "image": None,
                "rollout": {"paused": False},
            }
        )
        world.slots, world.answering = 100, True
        for _ in range(400):
            world.tick(3)
            self._reconcile(faulty=False)
            if world.status.holds("Ready"):
                break
        assert world.status.holds("Ready"), world.status.to_json()
        for role in ROLES:
            pool = world.status.pool(role)
            assert len(world.serving(role)) == pool.desired_replicas
            span = world.stored.spec.pool(role).pods_per_replica
            revisions = [pod.revision for pod in world.pods_of(role)]
            assert revisions == [pool.revision] * pool.desired_replicas * span
        world.reconcile()
        writes = world.writes
        world.run(900, step=300)
        assert world.writes == writes, "a settled fleet was written to"


def play(seeds):
    reached = Counter()
    for seed in seeds:
        try:
            reached += Run(seed).play()
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    return reached


def test_the_planner_converges_within_its_budgets():
    reached = play(range(60))
    faults = ["evict", "vanish", "crash", "freeze", "stale read", "operator killed"]
    outcomes = ["retired a serving worker", "RollingInPlace", "WorkerLost", "CreateFailed"]
    assert [what for what in faults + outcomes if not reached[what]] == []


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_planner_converges_within_its_budgets_for_many_seeds():
    assert play(range(60, 3000))["retired a serving worker"]


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (rollout, "_can_be_spared", lambda *_: True),
        (pairing.Pairing, "available", lambda _, roster, workers: [w for w in workers if w.ready]),
    ],
    ids=["no budget", "unpaired workers count"],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match="too few"):
        play(range(60))
