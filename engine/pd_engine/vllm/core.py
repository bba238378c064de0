"""The adapter's pure core: a leader whose engine is vLLM, and whose ranks are its other pods."""

from hashlib import sha256
from typing import NamedTuple

from pd_engine.leader.sessions import BaseLeader
from pd_engine.leader.startup import LoadedWorker
from pd_engine.protocol.commands import DrainAsked, Failed, Joined, Report
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.messages import VERSION, PodInfo, Stage, Status, TicketOffer
from pd_engine.protocol.topology import Source
from pd_engine.settings import WorkerSettings
from pd_engine.vllm.files import ServedFiles
from pd_engine.vllm.jobs import Call
from pd_engine.vllm.serving import VllmServing


class Started(NamedTuple):
    """What is known once vLLM answers."""

    version: str
    model: ServedFiles
    context_tokens: int
    block_size: int
    blocks: int
    pids: list[int]


class Adapter(BaseLeader[VllmServing]):
    def __init__(self, settings: WorkerSettings, pid: int, now: float) -> None:
        super().__init__(settings, pid, now)
        self._pods = {0: (settings.pod_name, settings.node_name)}

    @property
    def has_all_pods(self) -> bool:
        return len(self._pods) == self._settings.pod_count

    def reported(self, rank: int, report: Report, now: float) -> None:
        match report:
            case Joined():
                self._pods[rank] = report.pod, report.node
            case DrainAsked():
                self.drain(now)
            case Failed():
                raise FatalError(report.cause, report.message)

    def started(self, vllm: Started, now: float) -> None:
        loaded = LoadedWorker(self._offer_of(vllm), vllm.model.assets, host_blocks=0)
        self._begin_serving(VllmServing(self._outbox, self._settings, loaded, now))

    def take_calls(self) -> list[Call]:
        if self.serving is None:
            return []
        calls, self.serving.calls = self.serving.calls, []
        return calls

    def _starting_status(self) -> Status:
        if not self.has_all_pods:
            return Status(
                stage=Stage.GATHERING, progress=len(self._pods) / self._settings.pod_count
            )
        return Status(stage=Stage.LAUNCHING)

    def _check_timeouts(self, now: float) -> None:
        settings = self._settings
        if self.serving is None:
            if now >= self._startup_deadline:
                message = f"vLLM had not started after {settings.startup_seconds:g} s"
                raise FatalError(Cause.STARTUP_TIMEOUT, f"{message}; see timeouts.startupSeconds")
        elif self.serving.is_busy and now - self.serving.progressed_at >= settings.stall_seconds:
            message = f"vLLM had requests, and made no progress in {settings.stall_seconds:g} s"
            raise FatalError(Cause.STEP_STALLED, message)

    def _offer_of(self, vllm: Started) -> TicketOffer:
        settings, cuda = self._settings, self._settings.device == "Cuda"
        model = vllm.model.digest
        compatibility = VERSION, vllm.version, model, settings.vllm_variant, vllm.block_size
        fingerprint = sha256(repr(compatibility).encode()).hexdigest()[:16]
        batch_tokens, max_sequences = settings.batch_limits(cuda)
        gpus = ["GPU"] * len(settings.local_ranks) * cuda
        return TicketOffer(
            source=Source(settings.incarnation, fingerprint, settings.shape, vllm.blocks, []),
            names=settings.names,
            context_tokens=vllm.context_tokens,
            block_size=vllm.block_size,
            block_bytes=0,
            batch_tokens=batch_tokens,
            max_sequences=min(max_sequences, batch_tokens),  # as vLLM requires
            prefix_caching=settings.prefix_caching,
            model_revision=vllm.model.commit,
            transport="Nixl",
            engine=f"vLLM {vllm.version}",
            rank_pids=vllm.pids,
            pods=[PodInfo(*place, gpus) for _, place in sorted(self._pods.items())],
            shares_prompts=settings.prefix_caching,
        )
