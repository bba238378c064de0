"""Divides a request's timeline into phases, for the dashboard and for `pdcluster trace`."""

from typing import Literal

from pd_admin.timeline import TimelineEvent, TimelineView

Phase = Literal["queue", "prefill", "handoff", "decode"]

_MEANINGS: dict[str, tuple[Phase | None, str]] = {
    "queued": ("queue", "waits for room in both pools"),
    "requeued": ("queue", "waits for another worker"),
    "retried": ("queue", "waits to resume elsewhere"),
    "reserving": ("queue", "decode reserves its blocks"),
    "reserved": ("queue", "decode holds its blocks"),
    "prefilling": ("queue", "waits its turn at prefill"),
    "started": ("prefill", "the prompt is computed"),
    "first_token": ("handoff", "decode reads the last of the KV"),
    "drained": ("handoff", "prefill confirms that it held the KV"),
    "committed": ("decode", "decode generates"),
    "generating": ("decode", "decode generates"),
}


class TimelineStep(TimelineEvent):
    """An event, together with the time from it until the next event of the same choice."""

    lasted: float
    phase: Phase | None
    meaning: str


def steps_of(timeline: TimelineView) -> list[TimelineStep]:
    steps = []
    ends: dict[int, float] = {}
    for event in reversed(timeline.events):
        phase, meaning = _MEANINGS.get(event.event, (None, ""))
        end = ends.get(event.choice, timeline.seconds) if phase else event.seconds
        ends[event.choice] = event.seconds
        lasted = max(end - event.seconds, 0.0)
        steps.append(TimelineStep(**dict(event), lasted=lasted, phase=phase, meaning=meaning))
    steps.reverse()
    return sorted(steps, key=lambda step: step.choice)
