from pd_admin.fleet import FleetView
from pd_admin.load import WINDOW_SECONDS, LoadView, Traffic
from pd_operator.autoscale.memory import REMEMBERED_SECONDS, TrafficHistory


def answer_at(second):
    """Each second's count is that second's number."""
    counts = list(range(max(second - WINDOW_SECONDS, 0), second))
    return FleetView(workers=[], load=LoadView(traffic=Traffic(requests=counts)))


def test_windows_join_without_a_gap_or_a_repeat_however_often_it_plans():
    history = TrafficHistory()
    for second in range(2001):
        if second % 5 == 0:
            answer = answer_at(second)
        load = history.extend([answer], answer.load, second)
    assert load.traffic.requests == list(range(2000 - REMEMBERED_SECONDS, 2000))


def test_traffic_from_before_a_long_silence_is_forgotten():
    history = TrafficHistory()
    for second in (100, 200, 3800):
        answer = answer_at(second)
        load = history.extend([answer], answer.load, second)
    assert load.traffic.requests == answer.load.traffic.requests


def test_the_traffic_of_a_coordinator_that_has_gone_is_remembered():
    def answer(counts):
        return FleetView(workers=[], load=LoadView(traffic=Traffic(requests=counts)))

    history = TrafficHistory()
    for second, counts in (200, [10] * 120), (205, [5] * 115 + [10] * 5):
        answers = [answer(counts)]
        load = history.extend(answers, answers[0].load, second)
    assert load.traffic.requests == [10] * 125
