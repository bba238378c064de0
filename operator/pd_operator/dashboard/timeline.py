"""One request's timeline, as a coordinator tells it and as the page and `pdcluster trace` show it."""

from typing import Literal
from urllib.parse import quote

from pd_operator.api.schema import Document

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


class Moment(Document):
    seconds: float
    choice: int = 0
    event: str
    worker: str | None = None
    detail: str | None = None


class Step(Moment):
    """An event, and what went on from then until the choice's next one."""

    lasted: float
    phase: Phase | None
    meaning: str


class Timeline(Document):
    id: str
    code: str | None = None
    """None while it runs."""
    started_at: float
    seconds: float
    prompt_tokens: int = 0
    completion_tokens: int = 0
    events: tuple[Moment, ...] = ()

    def steps(self) -> list[Step]:
        steps = []
        ends: dict[int, float] = {}
        for moment in reversed(self.events):
            phase, meaning = _MEANINGS.get(moment.event, (None, ""))
            end = ends.get(moment.choice, self.seconds) if phase else moment.seconds
            ends[moment.choice] = moment.seconds
            lasted = max(end - moment.seconds, 0.0)
            steps.append(Step(**dict(moment), lasted=lasted, phase=phase, meaning=meaning))
        steps.reverse()
        return sorted(steps, key=lambda step: step.choice)


def request_path(request_id: str) -> str:
    return f"/admin/requests/{quote(request_id, safe='', errors='replace')}"


def slowest_path(count: int) -> str:
    return f"/admin/requests?slowest={count}"
