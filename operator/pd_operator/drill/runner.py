"""Puts a fleet under load, injects one fault at a time, and checks its guarantees after each."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from pd_admin.fleet import WorkerView
from pd_admin.timeline import request_path
from pd_operator.drill import answer_check, snapshot
from pd_operator.drill.faults import Fault, FaultInjector, Victim
from pd_operator.drill.snapshot import Snapshot
from pd_operator.loadgen.arrivals import concurrently
from pd_operator.loadgen.client import (
    DISCONNECTED,
    HANG,
    MALFORMED,
    OK,
    SECOND_ENDING,
    Answer,
    Client,
)
from pd_operator.loadgen.errors import RunError
from pd_operator.loadgen.workload import Body

COORDINATOR = "coordinator"
_BUSY_SECONDS = 10
"""How long to wait for a worker that has requests. Under `Adaptive`, prefill may never get any."""
_IDLE_SECONDS = 5


@dataclass
class Scenario:
    """One fault in one role, and its results."""

    fault: Fault
    role: str = ""
    victim: str = ""
    answers: list[Answer] = field(default_factory=list)
    detect_seconds: float | None = None
    """The time from the fault until no coordinator would use the worker."""
    recover_seconds: float | None = None
    """The time from the kill, or from the end of the freeze, until all workers are ready and a new
    request has succeeded."""
    leaked_blocks: int | None = None
    wrong_answers: int | None = None
    """This and `leaked_blocks` are None until they have been counted."""
    violations: list[str] = field(default_factory=list)
    """The guarantees that the fleet broke, or that could not be checked."""

    @property
    def title(self) -> str:
        return f"{self.fault} {self.role}" if self.role else "no fault"

    @property
    def endings(self) -> Counter[str]:
        return Counter(answer.code for answer in self.answers)


@dataclass(frozen=True, kw_only=True)
class DrillRunner:
    client: Client
    admins: Sequence[Client]
    inject: FaultInjector
    in_pods: bool
    concurrency: int
    freeze_seconds: float
    patience_seconds: float
    recover_seconds: float
    tolerance: float

    async def scenarios(self, roles: Sequence[str], faults: Sequence[Fault]) -> list[Scenario]:
        """Lists the scenarios to run on this fleet.

        It raises `RunError`, before any fault, if the fleet is busy, cannot serve, or has processes
        that cannot be reached.
        """
        await snapshot.take(self.admins)
        fleet = await snapshot.wait_for(self.admins, lambda now: now.idle, _IDLE_SECONDS)
        if fleet is None:
            raise RunError("the fleet is busy; the drill needs it idle, to count leaked blocks")
        if not all(one.can_serve for one in fleet.fleets):
            raise RunError("the fleet cannot serve yet; see `pdcluster status`")
        present: set[str] = {worker.role for worker in fleet.ready()}
        if not self.in_pods:
            present.add(COORDINATOR)
        faulty = [
            Scenario(f, r) for r in roles if r in present for f in faults if f is not Fault.NONE
        ]
        if not faulty and set(faults) != {Fault.NONE}:
            raise RunError(f"no {' or '.join(roles)} worker is ready; see `pdcluster status`")
        for worker in fleet.ready() if faulty else ():
            async with self.inject(Victim.worker(worker, in_pod=self.in_pods), Fault.NONE, 0):
                pass
        return [Scenario(Fault.NONE), *faulty]

    async def run(self, scenario: Scenario) -> None:
        try:
            await self._under_load(scenario)
            self._check_endings(scenario)
            if scenario.fault is Fault.NONE and not self.in_pods and not scenario.violations:
                await self._check_one_fleet(scenario.answers[-1])
            await self._check_leaks(scenario)
            if scenario.fault is Fault.NONE or scenario.recover_seconds is not None:
                await self._check_answers(scenario)
        except RunError as error:
            scenario.violations.append(str(error))

    async def _under_load(self, scenario: Scenario) -> None:
        stop = asyncio.Event()

        async def send(body: Body) -> Answer:
            answer = await self.client.stream(body)
            scenario.answers.append(answer)
            if not answer.ok:
                # Without a pause, a fleet that refuses at once would be flooded.
                await asyncio.sleep(0.2)
            return answer

        # Each scenario uses new prompts, because cached ones would need almost no KV transfer.
        requests = takewhile(lambda _: not stop.is_set(), answer_check.probes(secrets.token_hex(8)))
        load = asyncio.create_task(concurrently(send, requests, self.concurrency))
        try:
            while not scenario.answers:
                await asyncio.sleep(0.05)
            if scenario.fault is not Fault.NONE:
                await self._inject_fault(scenario)
            stop.set()
            await load
        finally:
            load.cancel()

    async def _inject_fault(self, scenario: Scenario) -> None:
        before = await snapshot.take(self.admins)
        worker = None if scenario.role == COORDINATOR else await self._busiest(scenario.role)
        if worker:
            victim = Victim.worker(worker, in_pod=self.in_pods)
        else:
            victim = Victim.coordinator(before.fleets[0])
        scenario.victim = victim.name

        async with self.inject(victim, scenario.fault, self.patience_seconds + self.freeze_seconds):
            since = time.monotonic()
            if worker:
                await self._time_detection(scenario, worker, since)
            if scenario.fault is Fault.FREEZE:
                await asyncio.sleep(since + self.freeze_seconds - time.monotonic())
                since = time.monotonic()

        def recovered(now: Snapshot) -> bool:
            served = any(answer.ok and answer.sent_at > since for answer in scenario.answers)
            return served and len(now.ready()) >= len(before.ready())

        if await snapshot.wait_for(self.admins, recovered, self.recover_seconds):
            scenario.recover_seconds = time.monotonic() - since
        else:
            scenario.violations.append(
                f"the fleet was not whole again within {self.recover_seconds:g} s"
            )

    async def _busiest(self, role: str) -> WorkerView:
        def at_work(now: Snapshot) -> bool:
            return any(worker.routes for worker in now.ready(role))

        fleet = await snapshot.wait_for(self.admins, at_work, _BUSY_SECONDS)
        workers = (fleet or await snapshot.take(self.admins)).ready(role)
        if not workers:
            raise RunError(f"no {role} worker is ready any more; see `pdcluster status`")
        return workers[0]

    async def _time_detection(self, scenario: Scenario, worker: WorkerView, since: float) -> None:
        seconds = self.patience_seconds
        if await snapshot.wait_for(self.admins, lambda now: now.gave_up_on(worker), seconds):
            scenario.detect_seconds = time.monotonic() - since
        else:
            scenario.violations.append(f"{worker.name} still counted as ready after {seconds:g} s")

    def _check_endings(self, scenario: Scenario) -> None:
        forbidden = {HANG, SECOND_ENDING, MALFORMED, DISCONNECTED}
        if scenario.fault is Fault.NONE:
            forbidden = set(scenario.endings) - {OK}
        elif scenario.role == COORDINATOR:
            # A coordinator's connections are expected to end with it.
            forbidden.remove(DISCONNECTED)
        for code, count in scenario.endings.items():
            if code in forbidden:
                first = next(answer for answer in scenario.answers if answer.code == code)
                scenario.violations.append(
                    f"{count} ended in {code}: {_request_prefix(first)}{first.message}"
                )

    async def _check_one_fleet(self, answer: Answer) -> None:
        """Checks that both ports belong to one fleet, so that the faults hit the fleet under load."""
        try:
            await self.admins[0].call(request_path(answer.request_id))
        except RunError as error:
            raise RunError(f"are --port and --admin-port those of one fleet? {error}") from None

    async def _check_leaks(self, scenario: Scenario) -> None:
        if await snapshot.wait_for(self.admins, lambda now: now.idle, self.patience_seconds):
            scenario.leaked_blocks = 0
            return
        fleet = await snapshot.take(self.admins)
        scenario.leaked_blocks = fleet.busy_blocks
        scenario.violations.append(f"{fleet.busy_blocks} blocks and {fleet.routes} routes leaked")

    async def _check_answers(self, scenario: Scenario) -> None:
        async def is_wrong(answer: Answer) -> bool:
            if reason := await answer_check.why_wrong(self.client, answer, self.tolerance):
                scenario.violations.append(f"a wrong answer: {_request_prefix(answer)}{reason}")
            return bool(reason)

        scenario.wrong_answers = sum(
            await concurrently(is_wrong, scenario.answers, self.concurrency)
        )


def _request_prefix(answer: Answer) -> str:
    return f"request {answer.request_id}: " if answer.request_id else ""
