from pd_admin.fleet import FleetView, WorkerView
from pd_operator.api.status import Condition, PDClusterStatus, PoolStatus, Problem, Worker
from pd_operator.presentation import overview
from pd_operator.presentation.health import Evidence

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


def rows(role, status, fleet):
    return overview.rows(role, Evidence(status, {"only": fleet}))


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


def test_a_worker_is_never_ready_on_the_word_of_the_status_alone():
    known = status(worker("Ready"))
    assert [rows("decode", known, seen)[0].state for seen in (fleet(), None)] == ["Lost", "Unknown"]


def test_a_starting_worker_says_how_far_it_has_come():
    view = (
        fleet(new="Starting")
        .workers[0]
        .model_copy(update={"stage": "Downloading", "progress": 0.4})
    )
    stages = [
        rows("decode", status(known), seen)[0].stage
        for known, seen in [
            (worker("Creating"), fleet()),
            (worker("Starting", pods=2, scheduled_pods=1), fleet()),
            (worker("Starting", scheduled_pods=1), fleet()),
            (worker("Starting", scheduled_pods=1), FleetView(workers=[view])),
            (worker("Joining"), fleet(new="Ready")),
        ]
    ]
    assert [(stage.text, stage.progress) for stage in stages] == [
        ("creating its pods", None),
        ("waiting for a node", 0.5),
        ("starting its processes", None),
        ("downloading the model", 0.4),
        ("joining the coordinators", None),
    ]
