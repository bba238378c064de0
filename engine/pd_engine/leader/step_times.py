"""Remembers how long this worker's steps take, by their size, for the autoscaler and the router."""

from pd_engine.protocol.messages import StepMeans, step_class

MAX_CLASSES = 24
"""The class of step that ran longest ago is forgotten first."""
RECENT_STEPS = 32
"""A class's means follow about this many of its latest steps."""


class StepTimes:
    def __init__(self) -> None:
        self._classes: dict[tuple[bool, int, int], StepMeans] = {}
        self._full_tokens = self._full_seconds = 0.0

    @property
    def prompt_rate(self) -> float:
        return self._full_tokens / self._full_seconds if self._full_seconds else 0

    def count_full(self, prompt_tokens: int, seconds: float) -> None:
        """Only a step that uses the whole budget shows how fast a backlog of prompts would go."""
        kept = 1 - 1 / RECENT_STEPS
        self._full_tokens = self._full_tokens * kept + prompt_tokens
        self._full_seconds = self._full_seconds * kept + seconds

    def count(self, prompts: bool, tokens: int, attended: float, seconds: float) -> None:
        kind = step_class(prompts, tokens, attended)
        old = self._classes.pop(kind, None) or StepMeans(prompts, 0, 0, 0, 0)
        steps = min(old.steps + 1, RECENT_STEPS)
        self._classes[kind] = StepMeans(
            prompts,
            steps,
            old.tokens + (tokens - old.tokens) / steps,
            old.attended + (attended - old.attended) / steps,
            old.seconds + (seconds - old.seconds) / steps,
        )
        if len(self._classes) > MAX_CLASSES:
            del self._classes[next(iter(self._classes))]

    def means(self) -> tuple[StepMeans, ...]:
        return tuple(self._classes.values())
