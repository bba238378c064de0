"""Puts a fleet under load, does it one harm at a time, and checks what it promises after each."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from pd_admin.fleet import WorkerView
from pd_admin.timeline import request_path
from pd_operator.load import judge, snapshot
from pd_operator.load.arrivals import concurrently
from pd_operator.load.client import DISCONNECTED, HANG, MALFORMED, OK, SECOND_ENDING, Answer, Client
from pd_operator.load.errors import LoadError
from pd_operator.load.faults import Fault, Strike, Victim
from pd_operator.load.snapshot import Snapshot
from pd_operator.load.workload import Body

COORDINATOR = "coordinator"
_BUSY_SECONDS = 10
"""How long to wait for a victim with work in hand. Under `Adaptive`, prefill may never get any."""
_IDLE_SECONDS = 5


@dataclass
class Stage:
    """One harm, and what came of it."""

    fault: Fault
    role: str = ""
    victim: str = ""
    answers: list[Answer] = field(default_factory=list)
    detect_seconds: float | None = None
    """From the fault until no coordinator would use the worker."""
    recover_seconds: float | None = None
    """From the kill or the thaw, until all workers are ready and a new request has succeeded."""
    leaked_blocks: int | None = None
    wrong_answers: int | None = None
    """Both are None until they have been counted."""
    breaches: list[str] = field(default_factory=list)
    """The promises that the fleet broke, or that could not be checked."""

    @property
    def title(self) -> str:
        return f"{self.fault} {self.role}" if self.role else "no fault"

    @property
    def endings(self) -> Counter[str]:
        return Counter(answer.code for answer in self.answers)


@dataclass(frozen=True, kw_only=True)
class Drill:
    client: Client
    admins: Sequence[Client]
    strike: Strike
    in_pods: bool
    concurrency: int
    freeze_seconds: float
    patience_seconds: float
    recover_seconds: float
    tolerance: float

    async def stages(self, roles: Sequence[str], faults: Sequence[Fault]) -> list[Stage]:
        """What this fleet can be put through. Refuses, before any harm, one that is not fit."""
        await snapshot.take(self.admins)
        fleet = await snapshot.wait_for(self.admins, lambda now: now.idle, _IDLE_SECONDS)
        if fleet is None:
            raise LoadError("the fleet is busy; the drill needs it idle, to count leaked blocks")
        if not all(one.can_serve for one in fleet.fleets):
            raise LoadError("the fleet cannot serve yet; see `pdcluster status`")
        present = {worker.role for worker in fleet.ready()}
        if not self.in_pods:
            present.add(COORDINATOR)
        harms = [Stage(f, r) for r in roles if r in present for f in faults if f is not Fault.NONE]
        if not harms and set(faults) != {Fault.NONE}:
            raise LoadError(f"no {' or '.join(roles)} worker is ready; see `pdcluster status`")
        for worker in fleet.ready() if harms else ():
            async with self.strike(Victim.worker(worker, in_pod=self.in_pods), Fault.NONE, 0):
                pass
        return [Stage(Fault.NONE), *harms]

    async def run(self, stage: Stage) -> None:
        try:
            await self._under_load(stage)
            self._check_endings(stage)
            if stage.fault is Fault.NONE and not self.in_pods and not stage.breaches:
                await self._check_one_fleet(stage.answers[-1])
            await self._check_leaks(stage)
            if stage.fault is Fault.NONE or stage.recover_seconds is not None:
                await self._check_answers(stage)
        except LoadError as error:
            stage.breaches.append(str(error))

    async def _under_load(self, stage: Stage) -> None:
        stop = asyncio.Event()

        async def send(body: Body) -> Answer:
            answer = await self.client.stream(body)
            stage.answers.append(answer)
            if not answer.ok:
                await asyncio.sleep(0.2)  # or a fleet that refuses at once would be flooded
            return answer

        # New prompts each time, since cached ones would hardly cross from prefill to decode.
        requests = takewhile(lambda _: not stop.is_set(), judge.probes(secrets.token_hex(8)))
        load = asyncio.create_task(concurrently(send, requests, self.concurrency))
        try:
            while not stage.answers:
                await asyncio.sleep(0.05)
            if stage.fault is not Fault.NONE:
                await self._harm(stage)
            stop.set()
            await load
        finally:
            load.cancel()

    async def _harm(self, stage: Stage) -> None:
        before = await snapshot.take(self.admins)
        worker = None if stage.role == COORDINATOR else await self._busiest(stage.role)
        if worker:
            victim = Victim.worker(worker, in_pod=self.in_pods)
        else:
            victim = Victim.coordinator(before.fleets[0])
        stage.victim = victim.name

        async with self.strike(victim, stage.fault, self.patience_seconds + self.freeze_seconds):
            since = time.monotonic()
            if worker:
                await self._time_detection(stage, worker, since)
            if stage.fault is Fault.FREEZE:
                await asyncio.sleep(since + self.freeze_seconds - time.monotonic())
                since = time.monotonic()

        def whole(now: Snapshot) -> bool:
            served = any(answer.ok and answer.sent_at > since for answer in stage.answers)
            return served and len(now.ready()) >= len(before.ready())

        if await snapshot.wait_for(self.admins, whole, self.recover_seconds):
            stage.recover_seconds = time.monotonic() - since
        else:
            stage.breaches.append(
                f"the fleet was not whole again within {self.recover_seconds:g} s"
            )

    async def _busiest(self, role: str) -> WorkerView:
        def at_work(now: Snapshot) -> bool:
            return any(worker.routes for worker in now.ready(role))

        fleet = await snapshot.wait_for(self.admins, at_work, _BUSY_SECONDS)
        workers = (fleet or await snapshot.take(self.admins)).ready(role)
        if not workers:
            raise LoadError(f"no {role} worker is ready any more; see `pdcluster status`")
        return workers[0]

    async def _time_detection(self, stage: Stage, worker: WorkerView, since: float) -> None:
        seconds = self.patience_seconds
        if await snapshot.wait_for(self.admins, lambda now: now.gave_up_on(worker), seconds):
            stage.detect_seconds = time.monotonic() - since
        else:
            stage.breaches.append(f"{worker.name} still counted as ready after {seconds:g} s")

    def _check_endings(self, stage: Stage) -> None:
        forbidden = {HANG, SECOND_ENDING, MALFORMED, DISCONNECTED}
        if stage.fault is Fault.NONE:
            forbidden = set(stage.endings) - {OK}
        elif stage.role == COORDINATOR:
            forbidden.remove(DISCONNECTED)  # a request belongs to the coordinator that took it
        for code, count in stage.endings.items():
            if code in forbidden:
                first = next(answer for answer in stage.answers if answer.code == code)
                stage.breaches.append(f"{count} ended in {code}: {_named(first)}{first.message}")

    async def _check_one_fleet(self, answer: Answer) -> None:
        """Or the drill would load one local fleet and harm another."""
        try:
            await self.admins[0].call(request_path(answer.request_id))
        except LoadError as error:
            raise LoadError(f"are --port and --admin-port those of one fleet? {error}") from None

    async def _check_leaks(self, stage: Stage) -> None:
        if await snapshot.wait_for(self.admins, lambda now: now.idle, self.patience_seconds):
            stage.leaked_blocks = 0
            return
        fleet = await snapshot.take(self.admins)
        stage.leaked_blocks = fleet.busy_blocks
        stage.breaches.append(f"{fleet.busy_blocks} blocks and {fleet.routes} routes leaked")

    async def _check_answers(self, stage: Stage) -> None:
        async def is_wrong(answer: Answer) -> bool:
            if reason := await judge.objection(self.client, answer, self.tolerance):
                stage.breaches.append(f"a wrong answer: {_named(answer)}{reason}")
            return bool(reason)

        stage.wrong_answers = sum(await concurrently(is_wrong, stage.answers, self.concurrency))


def _named(answer: Answer) -> str:
    return f"request {answer.request_id}: " if answer.request_id else ""
