"""How many KV blocks a rank has room for, and what to say when something does not fit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from pd_engine.models.config import ModelConfig
from pd_engine.models.model import Model
from pd_engine.protocol.commands import Slice, Step
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.sampling import Sampling, SequenceData
from pd_engine.protocol.topology import blocks_for, part
from pd_engine.rank.cache import Cache, block_bytes
from pd_engine.rank.group import Group
from pd_engine.rank.runner import Runner
from pd_engine.rank.sampling.grammar import Grammars
from pd_engine.settings import WorkerSettings

_GIB = 2**30
_CPU_TOKENS = 16 * 1280
"""Enough for 16 requests with prompts of 1,000 tokens."""
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

WEIGHTS_HINT = "use more tensorParallel or pipelineParallel, a 16-bit dtype, or more memory"
KV_HINT = "lower kvCacheTokens, hostCacheTokens or model.maxContextTokens, or add memory"
STEP_HINT = "lower maxBatchTokens, maxBatchRequests or kvCacheTokens"


def host_memory() -> int:
    """The container's limit, or else all that the machine has."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_host_memory(needed: int, what: str, hint: str) -> None:
    """The kernel grants any amount, and kills the process only when it touches too much."""
    if needed > (limit := host_memory()):
        message = f"{what} need {needed / _GIB:.1f} GiB, and there are {limit / _GIB:.1f}; {hint}"
        raise FatalError(Cause.OUT_OF_MEMORY, message)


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


def cpu_blocks(config: ModelConfig, block_size: int, memory: int) -> int:
    """One full context or, where that is cheap, more."""
    affordable = min(_GIB, memory // 4) // config.geometry(block_size).block_bytes
    roomy = min(blocks_for(_CPU_TOKENS, block_size), affordable)
    return max(blocks_for(config.context_tokens, block_size) + 1, roomy)


def gpu_blocks(model: Model, block_size: int) -> int:
    """Call it after `profile_run`. The allocator still holds that peak, so what is free is spare."""
    free, total = torch.cuda.mem_get_info(model.device)
    torch.cuda.empty_cache()
    # For the graphs, the transport, and steps that fragment the allocator more than those did.
    spare = max(_GIB, total // 16)
    blocks = (free - spare) // block_bytes(model, block_size)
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
    tokens, sequences = settings.batch_limits(cuda=model.device.type == "cuda")
    sequences, context = min(sequences, tokens), model.config.context_tokens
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
