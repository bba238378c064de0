"""What a rank does for `Load` and `Allocate`: from a model's files to a runner that can step."""

import gc
import logging
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pd_engine.checkpoint.files import ModelFiles
from pd_engine.checkpoint.fingerprint import fingerprint
from pd_engine.checkpoint.tensors import Checkpoint
from pd_engine.kernels.interface import KernelError
from pd_engine.kernels.select import torch_kernels, tuned_kernels
from pd_engine.kernels.timing import recorder
from pd_engine.models.config import ModelConfig, partition_of, refuse_unused, weight_bytes
from pd_engine.models.draft import read_draft
from pd_engine.models.model import Model, load_model
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.commands import Allocate, Loaded, ModelFacts
from pd_engine.protocol.messages import Stage
from pd_engine.protocol.topology import blocks_for
from pd_engine.rank import budget
from pd_engine.rank.cache import Cache
from pd_engine.rank.device import gpu_name
from pd_engine.rank.draft_weights import DraftWeights
from pd_engine.rank.drafter import Drafter
from pd_engine.rank.forward import Forward
from pd_engine.rank.graphs import StepGraphs
from pd_engine.rank.group import Group
from pd_engine.rank.progress import Progress
from pd_engine.rank.runner import Runner
from pd_engine.rank.sampling.grammar import Grammars
from pd_engine.rank.self_check import check_graphs, check_kernels
from pd_engine.settings import WorkerSettings

log = logging.getLogger(__name__)


class Startup:
    """Making one checks the kernels and loads the weights. Then call `report`, `allocate` and `runner`.

    If the self-check fails on any rank, all ranks of the worker serve with torch's kernels. They
    must agree, because a rank that captures graphs makes other collectives than one that does not.
    """

    model: Model
    _draft: Model | None

    def __init__(
        self,
        settings: WorkerSettings,
        files: ModelFiles,
        config: ModelConfig,
        group: Group,
        device: torch.device,
        progress: Progress | None = None,
    ) -> None:
        self._progress = progress = progress or Progress()
        self._settings, self._config, self._group, self._device = settings, config, group, device
        self._cuda, self._dtype = device.type == "cuda", getattr(torch, config.dtype)
        self._partition = partition_of(config, group.shape, group.rank)
        self._weight_bytes = weight_bytes(config, self._partition)
        draft = read_draft(settings, files, config)
        if not self._cuda:
            budget.require_room_for_weights(config, settings, draft[1] if draft else None)

        self._assets = Assets(config.vocab_size, files.assets())
        weights = files.weights(partial(progress.reach, Stage.DOWNLOADING))
        progress.reach(Stage.CHECKING)
        self._checkpoint = checkpoint = Checkpoint(weights, progress.read)
        refuse_unused(checkpoint, config)
        assets, from_hub = self._assets.files, bool(files.commit)
        digest = fingerprint(
            checkpoint, assets, config.variant, from_hub, group.rank, group.exchange
        )
        self.geometry = config.geometry(settings.block_size)
        self._draft_weights = DraftWeights(*draft) if draft and group.samples else None
        if draft:
            own = self._draft_weights.fingerprint if self._draft_weights else ""
            digest += "".join(group.exchange(own))
            self.geometry = self.geometry.with_draft(draft[1].geometry(settings.block_size))
        self._facts = ModelFacts(
            digest, files.commit, self.geometry, config.context_tokens, config.weight_format.name
        )

        for note in config.weight_format.notes if group.rank == 0 else ():
            log.info("The checkpoint is %s. %s", config.weight_format.name, note)

        self.fallback = self._first_fault(self._check_kernels)
        """Why torch's kernels serve, if they do."""
        self._load()
        if self._cuda and len(settings.local_ranks) % group.shape.tensor == 0:
            group.tune_all_reduce(config.hidden_size, self._dtype, device)

        # Building this holds the interpreter for long enough to delay heartbeats, so it is done
        # now, while silence is still excused, and not for the first request with a grammar.
        tokenizer = self._assets.files["tokenizer.json"]
        self.grammars = (
            Grammars(tokenizer, config.vocab_size, files.end_tokens()) if group.samples else None
        )
        self._pod = budget.measure_pod(self.model, group, settings, self._draft)

    def report(self) -> Loaded:
        settings, model = self._settings, self.model
        if self._cuda:
            self._profile()
        if settings.kv_cache_tokens:
            blocks = blocks_for(settings.kv_cache_tokens, settings.block_size)
        elif self._cuda:
            blocks = budget.gpu_blocks(model, settings.block_size, self._draft)
        else:
            host_blocks = settings.host_cache_tokens // settings.block_size
            blocks = budget.cpu_blocks(model.config, settings.block_size, self._pod, host_blocks)
        assets = self._assets if self._group.rank == 0 else None
        return Loaded(self._facts, gpu_name(model.device), blocks, assets)

    def allocate(self, command: Allocate) -> Cache:
        block_size = self._settings.block_size
        in_host_memory = command.host_blocks + (0 if self._cuda else command.blocks)
        self._pod.require_room(in_host_memory, block_size, budget.KV_HINT)
        tokens = command.blocks * block_size
        with budget.explaining_exhaustion(f"the KV of {tokens} tokens", budget.KV_HINT):
            return Cache(self.model, block_size, command.blocks, command.host_blocks, self._draft)

    def runner(self, cache: Cache, digests: Callable[[list[int]], list[bytes]] | None) -> Runner:
        # Torch's kernels get no graphs, since they would gather the longest context for each row.
        graphs = draft_graphs = drafter = None
        if self._cuda and not self.fallback:
            graphs = self._checked_graphs(self.model, cache.blocks)
            if graphs and self.geometry.draft_cells:
                draft_graphs = self._checked_graphs(self._draft, cache.draft_blocks)
            if self.fallback:
                graphs = self._draft = None
                del self.model
                gc.collect()  # The old weights must go first, and the graphs hold them in a cycle.
                self._load()
                self._profile()
        if self._draft and cache.draft_blocks is not None:
            forward = Forward(self._draft, cache.draft_blocks, draft_graphs)
            drafter = Drafter(forward, self._config.vocab_size)
        return Runner(self.model, cache, self._group, self.grammars, graphs, digests, drafter)

    def _check_kernels(self) -> None:
        started, kernels = time.monotonic(), tuned_kernels(self._device, self._dtype)
        record = recorder(self._device) if self._cuda else None
        block_size = self._settings.block_size
        check_kernels(self._config, self._partition, kernels, self._device, block_size, record)
        if draft := self._draft_weights:
            check_kernels(draft.config, draft.partition, kernels, self._device, block_size, record)
        seconds = time.monotonic() - started
        log.info("The %s kernels passed the self-check in %.2f s", kernels.name, seconds)

    def _checked_graphs(self, model: Model | None, blocks: Tensor | None) -> StepGraphs | None:
        """A rank that does not hold the model only learns whether its check failed."""
        if model is None or blocks is None:
            self.fallback = self._first_fault(lambda: None)
            return None
        limits = self._settings.batch_limits(cuda=True)
        with budget.explaining_exhaustion("the graphs", budget.STEP_HINT):
            graphs = StepGraphs(model, blocks, *limits, recorder(self._device))
        self.fallback = self._first_fault(lambda: check_graphs(model, blocks, graphs))
        return None if self.fallback else graphs

    def _first_fault(self, check: Callable[[], None]) -> str | None:
        """Runs a check on this rank, and returns the first failure among all of the worker's ranks."""
        fault = ""
        try:
            check()
        except KernelError as error:
            fault = str(error)
        except Exception as error:  # Triton's compiler and CUDA raise errors of many kinds.
            log.exception("The self-check crashed")
            fault = f"the self-check crashed with {type(error).__name__}: {error}"
        for rank, each in enumerate(self._group.exchange(fault)):
            if each:
                return f"on rank {rank}, {' '.join(each.split())}"
        return None

    def _load(self) -> None:
        config, device, size = self._config, self._device, self._weight_bytes
        kernels = torch_kernels() if self.fallback else tuned_kernels(device, self._dtype)
        log.info(
            "Loading %.0f MB of %s in %s on %s",
            size / 1e6,
            self._settings.model,
            config.dtype,
            device,
        )
        sizes = {name: entry.size for name, entry in self._checkpoint.entries.items()}
        self._progress.begin_loading(sizes, self._group.shape.pipeline)
        started, what = time.monotonic(), f"{size / 2**30:.1f} GiB of weights"
        with budget.explaining_exhaustion(what, budget.WEIGHTS_HINT):
            self.model = load_model(
                config, self._partition, self._checkpoint, kernels, device, self._group.all_reduce
            )
            self._draft = self._draft_weights.load(kernels, device) if self._draft_weights else None
        self._progress.reach(Stage.WARMING)
        log.info("Loaded in %.1f s; the %s kernels serve", time.monotonic() - started, kernels.name)

    def _profile(self) -> None:
        torch.cuda.empty_cache()
        with budget.explaining_exhaustion("the largest step", budget.STEP_HINT):
            budget.profile_run(self.model, self._group, self.grammars, self._settings)
