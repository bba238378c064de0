"""How many KV blocks a rank has room for, and what to say when something does not fit."""

import contextlib
from collections.abc import Iterator

import torch

from pd_engine.kernels.portable_attention import GATHERED_TOKENS
from pd_engine.models.config import ModelConfig, partition_of, weight_bytes
from pd_engine.models.model import Model
from pd_engine.protocol.commands import Slice, Step
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.sampling import Sampling, SequenceData
from pd_engine.protocol.topology import Shape, blocks_for, part
from pd_engine.rank import host_memory
from pd_engine.rank.cache import Cache, block_bytes
from pd_engine.rank.group import Group
from pd_engine.rank.host_memory import PodMemory
from pd_engine.rank.runner import SCORED_ROWS, Runner
from pd_engine.rank.sampling.grammar import Grammars
from pd_engine.settings import WorkerSettings

_GIB = 2**30
_CPU_TOKENS = 16 * 1280
"""Enough for 16 requests with prompts of 1,000 tokens."""
_RANK_RESERVE = 64 * 2**20
"""Host memory for a rank's transport, its requests, the code that it runs and the allocator's slack."""
_SCORED_LOGIT_BYTES, _SAMPLED_LOGIT_BYTES = 14, 28
"""For all the copies of one logit that exist at once, to score a prompt and to sample."""

WEIGHTS_HINT = "use more tensorParallel or pipelineParallel, a 16-bit dtype, or more memory"
KV_HINT = "lower kvCacheTokens, hostCacheTokens or model.maxContextTokens, or add memory"
STEP_HINT = "lower maxBatchTokens, maxBatchRequests or kvCacheTokens"


def require_room_for_weights(
    config: ModelConfig, settings: WorkerSettings, draft: ModelConfig | None = None
) -> None:
    """For a pod that computes on its CPUs. Call it before the weights are fetched."""
    needed = host_memory.held_by_parent()
    for rank in settings.local_ranks:
        partition = partition_of(config, settings.shape, rank)
        needed += host_memory.held_by_rank() + weight_bytes(config, partition)
        if draft and rank == settings.shape.sampling_rank:
            needed += weight_bytes(draft, partition_of(draft, Shape(), 0))
    what = "the pod's weights and processes"
    host_memory.require_memory(needed, host_memory.memory_limit(), what, WEIGHTS_HINT)


def measure_pod(
    model: Model, group: Group, settings: WorkerSettings, draft: Model | None = None
) -> PodMemory:
    """Every rank of the worker must call it, once it has loaded."""

    def in_pod(own: int) -> int:
        every = group.exchange(float(own))
        return int(sum(every[rank] for rank in settings.local_ranks))

    step = _cpu_step_bytes(model, settings) if model.device.type == "cpu" else 0
    return PodMemory(
        limit=host_memory.memory_limit(),
        held=in_pod(host_memory.held_by_rank()) + host_memory.held_by_parent(),
        reserved=in_pod(_RANK_RESERVE + step),
        block_bytes=in_pod(block_bytes(model, settings.block_size, draft)),
    )


def _cpu_step_bytes(model: Model, settings: WorkerSettings) -> int:
    """An estimate, because on a CPU a run of the largest steps would delay every start by seconds."""
    config, partition = model.config, model.partition
    tokens, _ = settings.batch_limits(cuda=False)
    width = 4 * config.hidden_size + 3 * len(partition.split(config.intermediate_size))
    layers = 4 * tokens * (width + model.step_width)
    if not model.kernels.name.startswith("native"):  # torch's attention copies one layer's contexts
        kv_heads, _, parts, _, head_size = model.block_shape(1)
        layers += 4 * max(GATHERED_TOKENS, config.context_tokens) * parts * kv_heads * head_size
    if not partition.predicts:
        return layers
    scored = _SCORED_LOGIT_BYTES * min(tokens, SCORED_ROWS)
    sampled = _SAMPLED_LOGIT_BYTES * min(tokens, settings.sampled_rows(cuda=False))
    # The stage's first rank gathers the whole vocabulary.
    columns = (
        len(partition.split(config.vocab_size)) if partition.tensor_rank else config.vocab_size
    )
    return layers + max(scored, sampled) * columns


@contextlib.contextmanager
def explaining_exhaustion(what: str, hint: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's allocator has an exception of its own.
        words = ("out of memory", "allocate memory", "not enough memory")
        if not isinstance(error, MemoryError) and not any(w in str(error) for w in words):
            raise
        reason = ". ".join(str(error).partition("\n")[0].split(". ")[:3]).rstrip(".")
        raise FatalError(Cause.OUT_OF_MEMORY, f"no room for {what} ({reason}); {hint}") from None


def cpu_blocks(config: ModelConfig, block_size: int, pod: PodMemory, host_blocks: int) -> int:
    """One full context or, where that is cheap and fits, more."""
    cheap = min(_GIB, pod.limit // 4) // config.geometry(block_size).block_bytes
    roomy = min(blocks_for(_CPU_TOKENS, block_size), cheap, pod.spare_blocks - host_blocks)
    return max(blocks_for(config.context_tokens, block_size) + 1, roomy)


def gpu_blocks(model: Model, block_size: int, draft: Model | None = None) -> int:
    """Call it after `profile_run`. The allocator still holds that peak, so what is free is spare."""
    free, total = torch.cuda.mem_get_info(model.device)
    torch.cuda.empty_cache()
    # For the graphs, the transport, and steps that fragment the allocator more than those did.
    spare = max(_GIB, total // 16)
    blocks = (free - spare) // block_bytes(model, block_size, draft)
    if blocks < 2:
        raise FatalError(
            Cause.OUT_OF_MEMORY,
            f"the weights and one step leave {free / _GIB:.1f} of the GPU's {total / _GIB:.1f} GiB, "
            f"too little for a KV cache; lower maxBatchTokens, or {WEIGHTS_HINT}",
        )
    return blocks


def profile_run(
    model: Model, group: Group, grammars: Grammars | None, settings: WorkerSettings
) -> None:
    """Runs the largest steps there can be, which also compiles the kernels and connects the ranks."""
    cuda = model.device.type == "cuda"
    tokens, _ = settings.batch_limits(cuda)
    sequences, context = min(settings.sampled_rows(cuda), tokens), model.config.context_tokens
    costly = Sampling(max_tokens=1, temperature=1, top_p=0.5, logprobs=20, prompt_logprobs=20)
    cache = Cache(model, settings.block_size, blocks=1)
    cache.blocks.zero_()
    runner = Runner(model, cache, group, grammars)
    longest = [min(context, tokens - start) for start in range(0, tokens, context)][:sequences]
    widest = [min(context, len(part(tokens, sequences, index))) for index in range(sequences)]
    for lengths in (longest, widest, [1] * sequences):
        step = Step(0, [], {}, list(range(len(lengths))))
        for number, length in enumerate(lengths):
            prompt, blocks = [0] * length, [0] * blocks_for(length, settings.block_size)
            step.admitted[number] = SequenceData(prompt, [], costly)
            step.slices.append(Slice(number, 0, prompt, blocks, sample=True))
        runner.step(step)
