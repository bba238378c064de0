"""The planner's world, with a load on it. The numbers are round, so that sizes can be worked out.

A prompt token takes 0.1 ms, so 10 requests/s of 1,000 tokens keep one prefill worker busy. A decode
step takes 10 ms and 0.4 ms for each sequence, so a full batch of 100 makes 2,000 tokens/s, and 10
requests/s with answers of 201 tokens fill one decode worker.
"""

import dataclasses
from collections import Counter, deque

from pd_admin.fleet import RequestCounts, WaitingCounts
from pd_admin.load import WINDOW_SECONDS, LoadView, PoolLoad, StepTime, Traffic, bound
from pd_operator.api.names import ROLES
from pd_operator.autoscale.autoscaler import Autoscaler
from tests.support.up import merged
from tests.support.world import World

POLL_SECONDS = 5
LIMITS = {"max_sequences": 100, "kv_cache_tokens": 10**7, "max_batch_tokens": 8192}
PREFILL = PoolLoad(
    steps=[
        StepTime(prompts=True, steps=32, tokens=n, attended=n * n / 2, seconds=n / 10_000)
        for n in (100, 1000, 4000)
    ],
    **LIMITS,
)
DECODE = PoolLoad(
    steps=[
        StepTime(prompts=False, steps=32, tokens=n, attended=n * 1000, seconds=0.01 + n * 0.0004)
        for n in (1, 10, 50)
    ],
    **LIMITS,
)


class LoadedWorld(World):
    def __init__(self, autoscaling=None, spec=None, slots=10_000):
        targets = {"scaleDownSeconds": 60} | (autoscaling or {})
        super().__init__(merged({"autoscaling": targets}, spec or {}), slots)
        self.pool_replicas = dict.fromkeys(ROLES, 1)
        self.rate, self.prompt, self.answer = 0, 1000, 201
        self.refused_share = 0
        self.queued = 0
        self.from_queue = 0
        """Requests a second that start besides those that arrive."""
        self.waiting = WaitingCounts()
        self.timed = True
        """Whether the workers report step times, which those of release 0.1.0 do not."""
        self.others = []
        """The answers of more coordinators."""
        self.history = []
        self._seconds = deque(maxlen=WINDOW_SECONDS)
        self._last_request = self.now

    @property
    def sizes(self):
        return tuple(self.status.pool(role).desired_replicas for role in ROLES)

    def decision(self, role):
        return self.status.autoscaling.pool(role)

    def offer(self, rate, seconds, **lengths):
        """Returns the sizes that the pools had meanwhile, without repeats."""
        self.rate, self.history = rate, [self.sizes]
        vars(self).update(lengths)
        self.run(seconds, step=POLL_SECONDS, check=self._note_sizes)
        return self.history

    def restart_operator(self):
        self.autoscaler = Autoscaler()

    def said(self, reason):
        return [event.message for event in self.events if event.reason == reason]

    def tick(self, seconds):
        super().tick(seconds)
        for _ in range(int(seconds)):
            rate = self.rate() if callable(self.rate) else self.rate
            refused = round(rate * self.refused_share)
            served = rate - refused + self.from_queue
            self._seconds.append((rate, refused, served, self.prompt, self.answer))
            if rate:
                self._last_request = self.now

    def fleet(self):
        figures = {"load": self._load(), "requests": RequestCounts(queued=self.queued)}
        return super().fleet().model_copy(update=figures | {"waiting": self.waiting})

    def observe(self, stored=None, pods=None):
        observed = super().observe(stored, pods)
        answers = [observed.coordinators.answers[0], *self.others]
        coordinators = dataclasses.replace(observed.coordinators, answers=answers)
        return dataclasses.replace(observed, coordinators=coordinators)

    def _note_sizes(self):
        if self.sizes != self.history[-1]:
            self.history.append(self.sizes)

    def _load(self):
        series, prompts = {name: [] for name in Traffic.model_fields}, Counter()
        for offered, refused, served, prompt, answer in self._seconds:
            prompts[bound(prompt)] += served
            for name, count in {
                "requests": offered,
                "unread": refused,
                "prompt_tokens": (offered - refused) * prompt,
                "started": served,
                "started_tokens": served * prompt,
                "cached_tokens": 0,
                "output_tokens": served * answer,
                "context_tokens": served * answer * prompt,
                "finished": served,
                "finished_tokens": served * answer,
            }.items():
                series[name].append(count)
        return LoadView(
            traffic=Traffic(**series),
            prompts=list((+prompts).items()),
            latencies=[(0.5, 0.05, sum(series["finished"]))],
            failed=sum(series["unread"]),
            idle_seconds=0 if self.queued else self.now - self._last_request,
            prefill=PREFILL if self.timed and self.serving("prefill") else PoolLoad(),
            decode=self._decode_load() if self.timed and self.serving("decode") else PoolLoad(),
        )

    def _decode_load(self):
        computes_prompts = self.stored.spec.routing.disaggregation == "Adaptive"
        steps = DECODE.steps + PREFILL.steps * computes_prompts
        return DECODE.model_copy(update={"steps": steps})
