"""Random fleets under random faults. The invariants are checked after every event."""

import multiprocessing
from collections import Counter

import pytest

from pd_engine.coordinator.attempt import AttemptState
from tests.sim.faults import FAULTS, LOSABLE
from tests.sim.run import Run

SEQUENCE_STATES = (
    *("EXPORT RUNNING", "EXPORT EXPORTED", "LOCAL WAITING", "LOCAL RUNNING"),
    *("IMPORT COPYING", "IMPORT READING", "IMPORT TRANSFERRED"),
)
ALWAYS_REACHED = (
    *(f"fault {name}" for name in FAULTS),
    *(f"fault during attempt {stage.name}" for stage in AttemptState),
    *(f"fault during sequence {state}" for state in SEQUENCE_STATES),
    *("preemption", "host restore", "event retried", "ending superseded"),
    *("handed back by a switch", "covered for a last worker", "choice without a handoff"),
    *("grammar compiled", "proposal accepted", "proposal rejected"),
    *("exit QuarantineExpired", "exit StepStalled", "exit RankLost"),
)


def play(seed):
    return Run(seed).play()


def play_on(seed):
    """A long run names every seed that fails, not only the first."""
    try:
        return play(seed)
    except Exception as error:
        print(f"seed {seed}: {str(error)[:200]}", flush=True)
        return Counter({f"FAILED: python -m tests.sim {seed}": 1})


def report(reached, seeds):
    print(
        f"\nIn {seeds} seeds:",
        *(f"{count:8} {what}" for what, count in sorted(reached.items())),
        sep="\n",
    )


def test_the_invariants_hold_on_a_fixed_set_of_seeds():
    reached = sum(map(play, range(300)), Counter())
    report(reached, 300)
    assert [what for what in ALWAYS_REACHED if not reached[what]] == []


def test_a_seed_replays_exactly():
    first, second, other = Run(7), Run(7), Run(8)
    for run in (first, second, other):
        run.play()
    assert (
        first.world.format_timeline()
        == second.world.format_timeline()
        != other.world.format_timeline()
    )


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_invariants_hold_on_ten_thousand_seeds():
    with multiprocessing.get_context("spawn").Pool() as pool:
        reached = sum(pool.imap_unordered(play_on, range(10_000), chunksize=50), Counter())
    report(reached, 10_000)
    assert [what for what in reached if what.startswith("FAILED")] == []
    wanted = (*ALWAYS_REACHED, *(f"lost {kind}" for kind in LOSABLE))
    assert [what for what in wanted if not reached[what]] == []
