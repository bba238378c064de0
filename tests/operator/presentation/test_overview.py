import pytest

from pd_admin.fleet import FleetView, WorkerView
from pd_admin.timeline import TimelineView
from pd_operator.api.status import Condition, PDClusterStatus, PoolStatus, Problem, Worker
from pd_operator.presentation.overview import health, rows
from pd_operator.presentation.timeline import steps_of

CRASH = Problem(reason="RankLost", message="rank 0 died")


def status(*workers, holding=("Available", "Ready")):
    conditions = [
        Condition(
            type=kind, status=str(kind in holding), reason=f"Of{kind}", last_transition_time=0
        )
        for kind in ("Available", "Ready", "Progressing", "Degraded")
    ]
    return PDClusterStatus(decode=PoolStatus(workers=list(workers)), conditions=conditions)


def worker(state, incarnation="new", **fields):
    return Worker(name="d-0", incarnation=incarnation, revision="r", state=state, since=0, **fields)


def fleet(**states):
    return FleetView(
        workers=[
            WorkerView(
                name="d-0", incarnation=key, role="decode", state=state, lost_reason="silence"
            )
            for key, state in states.items()
        ]
    )


@pytest.mark.parametrize(
    ("holding", "state", "reason"),
    [
        (("Available", "Ready"), "Ready", ""),
        (("Available", "Progressing"), "Progressing", "OfProgressing"),
        (("Available", "Progressing", "Degraded"), "Degraded", "OfDegraded"),
        (("Progressing", "Degraded"), "Unavailable", "OfDegraded"),
    ],
)
def test_health_is_the_worst_condition_with_its_cause(holding, state, reason):
    found = health(status(holding=holding))
    assert (found.state, found.reason) == (state, reason)


def test_a_killed_worker_is_lost_and_then_replaced():
    stages = [
        (worker("Ready", "old"), fleet(old="Ready")),
        (worker("Ready", "old"), fleet(old="Lost")),
        (worker("Starting", last_failure=CRASH), fleet(old="Lost")),
        (worker("Ready", last_failure=CRASH), fleet(old="Lost", new="Ready")),
    ]
    shown = [rows("decode", status(known), seen) for known, seen in stages]
    assert [(row.state, row.note and row.note.kind) for (row,) in shown] == [
        ("Ready", None),
        ("Lost", "Lost"),
        ("Starting", "Lost"),
        ("Ready", "Replaced"),
    ]
    assert "RankLost: rank 0 died" in shown[-1][0].note.text


def test_a_worker_that_no_coordinator_has_met_is_shown_with_its_problem():
    waiting = worker("Starting", problem=Problem(reason="Unschedulable", message="0/3 nodes"))
    (row,) = rows("decode", status(waiting), fleet())
    assert (row.view, row.note.text) == (None, "Unschedulable: 0/3 nodes")


def test_without_a_status_the_coordinators_list_is_shown():
    assert [row.state for row in rows("decode", None, fleet(a="Lost"))] == ["Lost"]
    assert rows("prefill", None, fleet(a="Lost")) == []


def test_a_step_lasts_until_the_next_event_of_its_own_choice():
    events = [
        (0, 0, "queued"),
        (0, 1, "queued"),
        (1, 0, "started"),
        (3, 1, "started"),
        (4, 0, "finished"),
    ]
    timeline = TimelineView(
        id="r",
        started_at=0,
        seconds=9,
        events=[{"seconds": at, "choice": choice, "event": event} for at, choice, event in events],
    )
    assert [(step.choice, step.phase, step.lasted) for step in steps_of(timeline)] == [
        (0, "queue", 1),
        (0, "prefill", 3),
        (0, None, 0),
        (1, "queue", 3),
        (1, "prefill", 6),
    ]
