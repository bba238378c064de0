"""The adapter's shell: makes the core's calls to vLLM, and watches that vLLM is alive."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from pd_engine.leader.shell import TICK_SECONDS, AwakeClock, LeaderShell
from pd_engine.lifetime import spawn
from pd_engine.protocol.errors import Cause, Code, FatalError
from pd_engine.settings import WorkerSettings
from pd_engine.vllm import wire
from pd_engine.vllm.client import UNREACHABLE, Client
from pd_engine.vllm.core import Adapter, Started
from pd_engine.vllm.files import read_files
from pd_engine.vllm.jobs import HangUp, Notify, Post
from pd_engine.vllm.processes import Processes
from pd_engine.vllm.serving import VllmServing

log = logging.getLogger(__name__)

PROBE_SECONDS = 0.25
METRICS_SECONDS = 5


class AdapterShell(LeaderShell[Adapter]):
    def __init__(self, settings: WorkerSettings, processes: Processes) -> None:
        super().__init__(settings, Adapter)
        self._client, self._processes = Client(settings.vllm_port or 0), processes
        self._posts: dict[int, asyncio.Task[None]] = {}
        self._has_answered = False

    def now(self) -> float:
        """A lease runs on while this process is paused, so this clock does too."""
        return time.monotonic()

    async def start(self) -> None:
        """Returns once vLLM serves."""
        files = await asyncio.to_thread(read_files, self.settings)
        while not (self.core.has_all_pods and await self._client.is_healthy()):
            await asyncio.sleep(PROBE_SECONDS)
        try:
            version = (await self._client.json("/version"))["version"]
            context = (await self._client.json("/v1/models"))["data"][0]["max_model_len"]
            sizes = int(context), *(await self._client.metrics()).cache_size()
        except (*UNREACHABLE, LookupError, ValueError) as error:
            message = f"vLLM does not say what it serves ({error!r}); use version {wire.VERSION}"
            raise FatalError(Cause.ENGINE_FAILED, message) from None
        _, failure = await self._client.generate(Post(0, wire.warm_up(), 1), lambda _: None)
        if failure:
            message = f"its first request failed: {failure.message}; use version {wire.VERSION}"
            raise FatalError(Cause.ENGINE_FAILED, message)
        if not version.startswith(f"{wire.VERSION}."):
            log.warning("vLLM is at version %s, and only %s is tested", version, wire.VERSION)
        if not self._processes.find():
            log.warning(
                "vLLM's processes are not visible, so a frozen engine takes stallSeconds to find"
            )
        started = Started(version, files, *sizes, self._processes.pids)
        self.tell(lambda: self.core.started(started, self.now()))
        if serving := self.core.serving:
            for job in self._probe(serving), self._watch(), self._follow_metrics(serving):
                spawn(job)

    def _advance(self) -> None:
        super()._advance()
        for call in self.core.take_calls():
            match call:
                case Post():
                    self._posts[call.number] = spawn(self._generate(call))
                case HangUp() if call.number in self._posts:
                    self._posts.pop(call.number).cancel()
                case Notify():
                    spawn(self._client.notify(call))

    async def _generate(self, call: Post) -> None:
        serving, number = self.core.serving, call.number
        assert serving
        ticket, failure = await self._client.generate(
            call, lambda samples: self.tell(lambda: serving.produced(number, samples, self.now()))
        )
        if failure and failure.code is Code.WORKER_LOST and not await self._client.is_healthy():
            # The sessions end first, or the request's retry could come back to this worker.
            self.end(FatalError(Cause.RANK_LOST, failure.message))
        self._posts.pop(number, None)
        self.tell(lambda: serving.ended(number, ticket, failure, self.now()))

    async def _probe(self, serving: VllmServing) -> None:
        """`/health` says 200 while the engine behind it is frozen, so that is looked at too."""
        with self._ending_on_error():
            while True:
                sent_at = self.now()
                if await self._client.is_healthy() and not self._processes.stopped():
                    serving.alive_at, self._has_answered = sent_at, True
                await asyncio.sleep(PROBE_SECONDS)

    async def _watch(self) -> None:
        clock, answered_at, limit = AwakeClock(self.now()), 0.0, self.settings.peer_seconds
        with self._ending_on_error():
            while True:
                await asyncio.sleep(TICK_SECONDS)
                frozen, now = self._processes.stopped(), clock.read(self.now())
                if self._has_answered:
                    answered_at, self._has_answered = now, False
                elif now - answered_at >= limit:
                    fault = f"'s process {frozen} was frozen" if frozen else " was not healthy"
                    raise FatalError(Cause.RANK_LOST, f"vLLM{fault} for {limit:g} s")

    async def _follow_metrics(self, serving: VllmServing) -> None:
        progress = None
        while True:
            await asyncio.sleep(min(METRICS_SECONDS, self.settings.stall_seconds / 4))
            with contextlib.suppress(*UNREACHABLE):
                metrics = await self._client.metrics()
                serving.sequences.preemptions = metrics.preemptions
                if metrics.progress != progress:
                    progress, serving.progressed_at = metrics.progress, self.now()

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except FatalError as error:
            self.end(error)
