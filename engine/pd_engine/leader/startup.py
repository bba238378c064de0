"""Takes a worker's ranks from joining to ready, and works out what the worker can offer."""

from dataclasses import dataclass
from hashlib import sha256

from pd_engine.leader.outbox import Outbox
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.commands import Allocate, Allocated, Joined, Load, Loaded, Progressed
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.messages import VERSION, Offer, PodInfo, Stage, Status
from pd_engine.protocol.topology import Source
from pd_engine.settings import WorkerSettings


@dataclass(frozen=True, slots=True)
class LoadedWorker:
    offer: Offer
    assets: Assets
    host_blocks: int


class WorkerStartup:
    def __init__(self, outbox: Outbox, settings: WorkerSettings) -> None:
        self._outbox = outbox
        self._settings = settings
        self._ranks = range(settings.shape.ranks)
        self._host_blocks = settings.host_cache_tokens // settings.block_size
        self._joined: dict[int, Joined] = {}
        self._loaded: dict[int, Loaded] = {}
        self._allocated: dict[int, Allocated] = {}
        self._progress = dict.fromkeys(self._ranks, Progressed(Stage.PREPARING))

    def status(self) -> Status:
        """A worker has come as far as its slowest rank."""
        if len(self._joined) < len(self._ranks):
            return Status(stage=Stage.GATHERING, progress=len(self._joined) / len(self._ranks))
        slowest = min(
            self._progress.values(), key=lambda p: ([*Stage].index(p.stage), p.share or 0)
        )
        return Status(stage=slowest.stage, progress=slowest.share)

    def reported(
        self, rank: int, report: Joined | Progressed | Loaded | Allocated
    ) -> LoadedWorker | None:
        match report:
            case Progressed():
                self._progress[rank] = report
            case Joined():
                self._joined[rank] = report
                if len(self._joined) == len(self._ranks):
                    self._outbox.commands.append(Load(self._joined[0].store))
            case Loaded():
                self._loaded[rank], self._progress[rank] = report, Progressed(Stage.WARMING)
                if len(self._loaded) == len(self._ranks):
                    self._check_models_agree()
                    self._outbox.commands.append(Allocate(self._blocks(), self._host_blocks))
            case Allocated():
                self._allocated[rank] = report
                if len(self._allocated) == len(self._ranks):
                    assets = self._loaded[0].assets
                    assert assets is not None
                    return LoadedWorker(self._offer(), assets, self._host_blocks)
        return None

    def overdue(self) -> FatalError:
        verb, late = "joined", [rank for rank in self._ranks if rank not in self._joined]
        if not late:
            done = self._loaded if len(self._loaded) < len(self._ranks) else self._allocated
            verb, late = "loaded", [rank for rank in self._ranks if rank not in done]
        message = f"ranks {late} had not {verb} after {self._settings.startup_seconds:g} s"
        return FatalError(Cause.STARTUP_TIMEOUT, f"{message}; see timeouts.startupSeconds")

    def _blocks(self) -> int:
        return min(loaded.blocks for loaded in self._loaded.values())

    def _check_models_agree(self) -> None:
        for rank, loaded in self._loaded.items():
            if loaded.model.fingerprint != self._loaded[0].model.fingerprint:
                message = f"ranks 0 and {rank} found different files at {self._settings.model}"
                raise FatalError(Cause.MODEL_LOAD_FAILED, message)

    def _offer(self) -> Offer:
        settings, first = self._settings, self._loaded[0]
        transport = self._allocated[0].transport
        compatibility = (VERSION, first.model.fingerprint, settings.block_size, transport)
        fingerprint = sha256(repr(compatibility).encode()).hexdigest()[:16]
        endpoints = [self._allocated[rank].endpoint for rank in self._ranks]
        batch_tokens, max_sequences = settings.batch_limits(cuda=first.gpu is not None)
        return Offer(
            source=Source(
                settings.incarnation, fingerprint, settings.shape, self._blocks(), endpoints
            ),
            names=settings.names,
            context_tokens=first.model.context_tokens,
            block_size=settings.block_size,
            block_bytes=first.model.geometry.block_bytes,
            batch_tokens=batch_tokens,
            max_sequences=max_sequences,
            prefix_caching=settings.prefix_caching,
            model_revision=first.model.revision,
            transport=transport,
            kernels=self._allocated[0].kernels,
            weight_format=first.model.weight_format,
            speculation=settings.speculation or "",
            rank_pids=[self._joined[rank].pid for rank in self._ranks],
            pods=self._pods(),
            shares_prompts=True,
        )

    def _pods(self) -> list[PodInfo]:
        pods: dict[str, PodInfo] = {}
        for rank in self._ranks:
            joined, gpu = self._joined[rank], self._loaded[rank].gpu
            pod = pods.setdefault(joined.pod, PodInfo(joined.pod, joined.node, []))
            if gpu:
                pod.gpus.append(gpu)
        return list(pods.values())
