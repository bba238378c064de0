"""The production coordinator and leader cores, in virtual time, with ranks that only take time.

Control messages arrive at once, and nothing fails. The simulator in tests/sim is the one for faults.
"""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import count

from benchmarks.autoscaling import h100
from benchmarks.autoscaling.days import Arrival
from pd_admin.fleet import FleetView, RequestCounts, WaitingCounts
from pd_engine.coordinator import effects, fleet
from pd_engine.coordinator.core import Coordinator
from pd_engine.leader.core import Leader
from pd_engine.protocol import commands, messages
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.errors import Failure
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.sampling import Sample, Sampling
from pd_engine.settings import CoordinatorSettings, WorkerSettings

FIRST_TOKEN_SECONDS = 2
INTER_TOKEN_SECONDS = 0.1 * h100.GRAIN
_TOKEN = Sample(0)


class Engine:
    def __init__(self, settings: CoordinatorSettings, now: float) -> None:
        self.now = self._started = now
        self.coordinator = Coordinator(settings)
        self.met = self.missed = 0
        self._settings = settings
        self._workers: dict[int, Worker] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._ids = count()
        self._woken: dict[Worker, None] = {}
        self._times: dict[EngineRequest, list[float]] = {}
        """When each unanswered request arrived, and when its first token did."""
        self._tick()

    @property
    def unanswered(self) -> int:
        return len(self._times)

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time, next(self._ids), action))

    def run_until(self, time: float) -> None:
        while self._timers and self._timers[0][0] <= time:
            self.now, _, action = heapq.heappop(self._timers)
            action()
            self._exchange_messages()
        self.now = time

    def start(self, settings: WorkerSettings) -> "Worker":
        worker = Worker(self, next(self._ids), settings)
        self._workers[worker.session] = worker
        return worker

    def wake(self, worker: "Worker") -> None:
        self._woken[worker] = None

    def stop(self, worker: "Worker") -> None:
        worker.exited = True
        self._workers.pop(worker.session, None)
        self.coordinator.closed(worker.session, "it exited", self.now)

    def submit(self, arrival: Arrival) -> None:
        core = self.coordinator
        if core.requests.queued >= self._settings.max_queued_requests:
            core.load.refused(self.now)
            self.missed += 1
            return
        number, sampling = next(self._ids), Sampling(max_tokens=arrival.answer)
        prompt, cohort = [0] * arrival.prompt, core.choose_cohort(None)
        request = EngineRequest(str(number), 0, cohort.fingerprint, prompt, sampling)
        self._times[request] = [self.now]
        core.submit(request, self.now)

    def admin_fleet(self, with_load: bool) -> FleetView:
        core, now = self.coordinator, self.now
        queued = core.requests.queued
        return FleetView(
            uptime_seconds=now - self._started,
            can_serve=core.can_serve(now),
            requests=RequestCounts(queued=queued, active=len(core.requests.live) - queued),
            waiting=WaitingCounts.model_validate(fleet.waiting(core.membership)),
            load=core.load.view(core.membership.workers.values(), now) if with_load else None,
            workers=[fleet.worker_view(worker, now) for worker in fleet.listed(core.membership)],
        )

    def _tick(self) -> None:
        self.coordinator.tick(self.now)
        self._woken.update(dict.fromkeys(self._workers.values()))
        self.at(self.now + 1, self._tick)

    def _exchange_messages(self) -> None:
        while True:
            woken, self._woken = self._woken, {}
            for worker in woken:
                if not worker.exited:
                    worker.advance()
            for effect in self.coordinator.advance(self.now):
                if isinstance(effect, effects.Send) and effect.session in self._workers:
                    worker = self._workers[effect.session]
                    worker.leader.received(effect.session, effect.message, self.now)
                    if not _can_wait(effect.message, worker.leader):
                        self.wake(worker)
                elif isinstance(effect, effects.Note) and effect.event is effects.Event.FIRST_TOKEN:
                    self._times[effect.request].append(self.now)
                elif isinstance(effect, effects.End):
                    self._judge(effect)
            if not self._woken:
                return

    def _judge(self, end: effects.End) -> None:
        times, gaps = self._times.pop(end.request), len(end.request.generated) - 1
        met = (
            not isinstance(end.ending, Failure)
            and times[1] - times[0] <= FIRST_TOKEN_SECONDS
            and self.now - times[1] <= gaps * INTER_TOKEN_SECONDS
        )
        self.met += met
        self.missed += not met


class Worker:
    def __init__(self, engine: Engine, session: int, settings: WorkerSettings) -> None:
        self.session = session
        self.settings = settings
        self.created_at = engine.now
        self.exited = False
        self.leader = Leader(settings, pid=0, now=engine.now)
        self._engine = engine
        self._gpu_free_at = self._link_free_at = 0.0
        self.leader.opened(session)
        self._report(commands.Joined(settings.incarnation, 0, 0, settings.pod_name, ""))

    def drain(self) -> None:
        self.leader.drain(self._engine.now)
        self._engine.wake(self)

    def advance(self) -> None:
        engine = self._engine
        done = self.leader.advance(engine.now)
        for _, message in done.messages:
            engine.coordinator.received(self.session, message, engine.now)
        for command in done.commands:
            self._obey(command)
        if done.drained:
            engine.stop(self)

    def _obey(self, command: commands.Command) -> None:
        now = self._engine.now
        if isinstance(command, commands.Step):
            seconds = _seconds(command) if command.slices else 0
            samples = {piece.sequence: _TOKEN for piece in command.slices if piece.sample}
            self._gpu_free_at = max(now, self._gpu_free_at) + seconds
            self._report_at(self._gpu_free_at, commands.StepEnded(command.number, seconds, samples))
        elif isinstance(command, commands.Read):
            seconds = h100.read_seconds(len(command.blocks))
            self._link_free_at = max(now, self._link_free_at) + seconds
            self._report_at(self._link_free_at, commands.ReadEnded(command.number))
        elif isinstance(command, commands.Load):
            facts = commands.ModelFacts("8b", "", h100.GEOMETRY, h100.CONTEXT_TOKENS)
            blocks = h100.KV_CACHE_TOKENS // h100.BLOCK_SIZE
            loaded = commands.Loaded(facts, None, blocks, Assets(1, {}))
            self._report_at(now + h100.STARTUP_SECONDS, loaded)
        elif isinstance(command, commands.Allocate):
            self._report(commands.Allocated("Nixl", b""))

    def _report_at(self, time: float, report: commands.Report) -> None:
        self._engine.at(time, partial(self._report, report))

    def _report(self, report: commands.Report) -> None:
        self.leader.reported(0, report, self._engine.now)
        self._engine.wake(self)


def _can_wait(message: messages.ToLeader, leader: Leader) -> bool:
    """Whether the message changes nothing before the running step ends, which saves time here."""
    is_stepping = leader.serving is not None and len(leader.serving.scheduler.steps_in_flight) > 1
    return is_stepping and isinstance(message, messages.Commit | messages.Abort)


def _seconds(step: commands.Step) -> float:
    prompts, decodes, context = 0.0, 0, 0
    for piece in step.slices:
        if len(piece.tokens) > 1:
            prompts += h100.prompt_seconds(piece.start, piece.start + len(piece.tokens))
        else:
            decodes += 1
            context += piece.start
    return h100.step_seconds(prompts, decodes, context)
