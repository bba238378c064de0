import pytest

from pd_admin.phases import spans_of, totals
from pd_admin.timeline import TimelineView

ROUTED = "queued reserving:d reserved:d prefilling:p started:p"


def timeline(*choices, seconds=20):
    """Each event comes one second after the one before."""
    events = [
        dict(
            zip(("event", "worker", "detail"), word.split(":", 2), strict=False),
            seconds=at,
            choice=choice,
        )
        for choice, words in enumerate(choices)
        for at, word in enumerate(words.split(), 1)
    ]
    return TimelineView(id="r", started_at=0, seconds=seconds, events=events)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (
            f"{ROUTED} first_token:p drained:d committed:d finished",
            [("queue", None, 5), ("prefill", "p", 1), ("handoff", "d", 2), ("decode", "d", 1)],
        ),
        (
            f"{ROUTED} prefilled:p drained:d committed:d first_token:d finished",
            [("queue", None, 5), ("prefill", "p", 1), ("handoff", "d", 2), ("decode", "d", 2)],
        ),
        (
            "queued generating:d started:d first_token:d",
            [("queue", None, 3), ("prefill", "d", 1), ("decode", "d", 16)],
        ),
        ("queued failed", [("queue", None, 2)]),
    ],
    ids=["a handoff", "by ticket", "no handoff, and still running", "never routed"],
)
def test_a_span_is_named_for_what_happens_in_it(events, expected):
    assert [(s.phase, s.worker, s.seconds) for s in spans_of(timeline(events))] == expected


def test_a_retry_has_phases_of_its_own_and_the_totals_are_of_the_last_choice_to_end():
    lost = f"{ROUTED} first_token:p committed:d retried::worker_lost:gone"
    spans = spans_of(
        timeline("queued cancelled", f"{lost} generating:e started:e resumed:e finished")
    )
    assert [(s.retry, s.phase, s.error) for s in spans if s.choice] == [
        *((0, phase, None) for phase in ("queue", "prefill", "handoff")),
        (0, "decode", "worker_lost"),
        *((1, phase, None) for phase in ("queue", "prefill", "decode")),
    ]
    assert totals(spans) == {"queue": 7, "prefill": 2, "handoff": 1, "decode": 2}
