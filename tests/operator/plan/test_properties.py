"""Random edits, pod faults, stale reads and operator deaths, judged against what really exists.

A failure names its seed, and replays with `Run(seed).play()`.
"""

from collections import Counter

import pytest

from pd_operator.plan import pairing, rollout, scaling
from tests.support.planner_run import Run

SEEDS = range(50)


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
    reached = play(SEEDS)
    faults = ["evict", "vanish", "crash", "freeze", "stale read", "operator killed"]
    specs = ["Always", "Adaptive", "zero replicas", "Paused", "no spare capacity"]
    outcomes = [
        "retired a serving worker",
        "gave way",
        "RollingInPlace",
        "WorkerLost",
        "CreateFailed",
    ]
    assert [what for what in faults + specs + outcomes if not reached[what]] == []


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_planner_converges_within_its_budgets_for_many_seeds():
    assert play(range(SEEDS.stop, 3000))["retired a serving worker"]


def count_the_unpaired(_, pool, workers):
    return [worker for worker in workers if worker.ready]


def roll_on(pool, pairing, budgets):
    pool.add(pool.target)


@pytest.mark.parametrize(
    ("owners", "name", "bug", "complaint"),
    [
        ([rollout], "_can_be_spared", lambda *_: True, "too few"),
        ([pairing.Pairing], "available", count_the_unpaired, "too few"),
        ([scaling], "resize_paused", roll_on, "through a pause"),
        ([rollout, scaling], "must_revert_to_stable", lambda *_: False, "never Ready"),
        ([scaling], "must_yield_nodes", lambda *_: False, "never Ready"),
    ],
    ids=["no budget", "unpaired workers count", "no pause", "no stepping back", "no giving way"],
)
def test_a_planted_bug_is_caught(monkeypatch, owners, name, bug, complaint):
    for owner in owners:
        monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=complaint):
        play(SEEDS)
