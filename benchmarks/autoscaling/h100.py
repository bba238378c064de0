"""How long an 8B model in bfloat16 would take on one H100. None of these times was measured.

They follow from the shape of Llama 3.1 8B and from the card's peak rates, of which the engine is
assumed to reach a fixed share.
"""

from pd_engine.protocol.topology import Geometry

GRAIN = 16
"""One simulated token stands for this many, in prompts and in answers, which makes a day cheap to
run. So one simulated decode step takes as long as this many real ones."""
BLOCK_SIZE = 4

_PARAMETERS = 8.03e9
_WEIGHT_BYTES = 2 * _PARAMETERS
_KV_BYTES_PER_TOKEN = 32 * 8 * 128 * 2 * 2
_FLOPS_PER_ATTENDED = 32 * 4096 * 4
_FLOPS = 0.6 * 798e12
_BYTES_PER_SECOND = 0.8 * 3.0e12
_STEP_OVERHEAD_SECONDS = 0.001
_LINK_BYTES_PER_SECOND = 25e9

STARTUP_SECONDS = 60
"""20 s to read the weights at 0.8 GB/s, and 40 s for the pod, the imports and the CUDA graphs."""
KV_CACHE_TOKENS = int((0.9 * 78 * 2**30 - _WEIGHT_BYTES) / _KV_BYTES_PER_TOKEN) // GRAIN
MAX_BATCH_TOKENS = 8192 // GRAIN
MAX_SEQUENCES = 256
CONTEXT_TOKENS = 131_072 // GRAIN
GEOMETRY = Geometry(layers=1, kv_heads=1, head_size=1, block_size=BLOCK_SIZE, item_bytes=2)
"""A leader uses this only to divide a transfer into reads. With tiny blocks, one read is enough."""


def prompt_seconds(start: float, end: float) -> float:
    """The arithmetic for the simulated tokens from `start` to `end` of one prompt."""
    tokens, attended = (end - start) * GRAIN, (end**2 - start**2) / 2 * GRAIN**2
    return (2 * _PARAMETERS * tokens + _FLOPS_PER_ATTENDED * attended) / _FLOPS


def step_seconds(prompts_seconds: float, decodes: float, context: float) -> float:
    """A step with that much `prompt_seconds`, and with `decodes` sequences of `context` in all."""
    weights = _WEIGHT_BYTES / _BYTES_PER_SECOND
    if not decodes:
        return _STEP_OVERHEAD_SECONDS + max(weights, prompts_seconds)
    products = max(weights, 2 * _PARAMETERS * decodes / _FLOPS)
    attention = context * GRAIN * _KV_BYTES_PER_TOKEN / _BYTES_PER_SECOND
    return GRAIN * (_STEP_OVERHEAD_SECONDS + products + attention) + prompts_seconds


def read_seconds(blocks: int) -> float:
    return blocks * BLOCK_SIZE * GRAIN * _KV_BYTES_PER_TOKEN / _LINK_BYTES_PER_SECOND
