import pytest

from pd_admin.fleet import FleetView
from pd_operator.plan.fleet import combine


def answer(queued=0, **member):
    worker = {"name": "w", "incarnation": "1", "role": "decode", "state": "Ready"} | member
    return FleetView.model_validate(
        {"requests": {"queued": queued}, "workers": [worker], "later": 1}
    )


def test_requests_and_routes_add_up_and_blocks_do_not():
    blocks = {"total": 8, "held": 3}
    view = combine([answer(1, routes=2, blocks=blocks), None, answer(4, routes=5, blocks=blocks)])
    (member,) = view.workers
    assert (view.requests.queued, member.routes, member.blocks.held) == (5, 7, 3)


@pytest.mark.parametrize(
    ("states", "agreed"),
    [(("Lost", "Ready"), "Ready"), (("Ready", "Draining"), "Draining"), (("Lost", "Lost"), "Lost")],
)
def test_a_worker_is_lost_only_if_no_coordinator_knows_better(states, agreed):
    assert combine(answer(state=state) for state in states).workers[0].state == agreed


def test_two_incarnations_of_one_name_are_two_workers():
    assert len(combine([answer(incarnation="1"), answer(incarnation="2")]).workers) == 2
