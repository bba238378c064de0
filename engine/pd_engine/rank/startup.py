"""What a rank does for `Load` and `Allocate`: from a model's files to a runner that can step."""

import logging
import time
from collections.abc import Callable

import torch

from pd_engine.checkpoint.files import ModelFiles
from pd_engine.checkpoint.tensors import Checkpoint
from pd_engine.kernels.select import select_kernels
from pd_engine.models.config import ModelConfig, partition_of, refuse_unused, weight_bytes
from pd_engine.models.model import load_model
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.commands import Allocate, Loaded, ModelFacts
from pd_engine.protocol.topology import blocks_for
from pd_engine.rank import budget
from pd_engine.rank.cache import Cache, block_bytes
from pd_engine.rank.device import gpu_name
from pd_engine.rank.graphs import DecodeGraphs, cuda_recorder, graph_sizes
from pd_engine.rank.group import Group
from pd_engine.rank.runner import Runner
from pd_engine.rank.sampling.grammar import Grammars
from pd_engine.settings import WorkerSettings

log = logging.getLogger(__name__)


class Startup:
    """Making one loads the weights. Then call `report`, `allocate` and `runner`, in that order."""

    def __init__(
        self,
        settings: WorkerSettings,
        files: ModelFiles,
        config: ModelConfig,
        group: Group,
        device: torch.device,
    ) -> None:
        self._settings, self._group, self._cuda = settings, group, device.type == "cuda"
        partition = partition_of(config, group.shape, group.rank)
        size = weight_bytes(config, partition)
        self._host_bytes = 0 if self._cuda else size
        budget.require_host_memory(self._host_bytes, "a rank's weights", budget.WEIGHTS_HINT)

        self._assets = Assets(config.vocab_size, files.assets())
        checkpoint = Checkpoint(files.weights())
        refuse_unused(checkpoint, config)
        fingerprint = checkpoint.fingerprint(self._assets.files, config.dtype, bool(files.commit))
        geometry = config.geometry(settings.block_size)
        self._facts = ModelFacts(fingerprint, files.commit, geometry, config.context_tokens)

        started = time.monotonic()
        kernels = select_kernels(device, getattr(torch, config.dtype))
        log.info("Loading %.0f MB of %s in %s on %s", size / 1e6, files.name, config.dtype, device)
        with budget.explaining_exhaustion(
            f"{size / 2**30:.1f} GiB of weights", budget.WEIGHTS_HINT
        ):
            self.model = load_model(config, partition, checkpoint, kernels, device, group.summed)
        log.info("Loaded in %.1f s", time.monotonic() - started)

        # Not left for the first grammar: it holds the interpreter, and so the heartbeats, too long.
        tokenizer = self._assets.files["tokenizer.json"]
        self._grammars = (
            Grammars(tokenizer, config.vocab_size, files.end_tokens()) if group.samples else None
        )

    def report(self) -> Loaded:
        settings, model = self._settings, self.model
        if self._cuda:
            torch.cuda.empty_cache()
            with budget.explaining_exhaustion("the largest step", budget.STEP_HINT):
                budget.rehearse(model, self._group, self._grammars, settings)
        if settings.kv_cache_tokens:
            blocks = blocks_for(settings.kv_cache_tokens, settings.block_size)
        elif self._cuda:
            blocks = budget.gpu_blocks(model, settings.block_size)
        else:
            blocks = budget.cpu_blocks(model.config, settings.block_size, budget.host_memory())
        assets = self._assets if self._group.rank == 0 else None
        return Loaded(self._facts, gpu_name(model.device), blocks, assets)

    def allocate(self, command: Allocate) -> Cache:
        block_size = self._settings.block_size
        in_host_memory = command.host_blocks + (0 if self._cuda else command.blocks)
        needed = self._host_bytes + in_host_memory * block_bytes(self.model, block_size)
        what = f"a rank's weights and the KV of {in_host_memory * block_size} tokens"
        budget.require_host_memory(needed, what, budget.KV_HINT)
        tokens = command.blocks * block_size
        with budget.explaining_exhaustion(f"the KV of {tokens} tokens", budget.KV_HINT):
            return Cache(self.model, block_size, command.blocks, command.host_blocks)

    def runner(self, cache: Cache, digests: Callable[[list[int]], list[bytes]] | None) -> Runner:
        graphs = None
        # The torch kernels would gather a whole context for each sequence of a graph.
        if self.model.kernels.name == "triton":
            sizes = graph_sizes(min(self._settings.batch_limits(cuda=True)))
            with budget.explaining_exhaustion("the decode graphs", budget.STEP_HINT):
                graphs = DecodeGraphs(self.model, cache, sizes, cuda_recorder())
        return Runner(self.model, cache, self._group, self._grammars, graphs, digests)
