"""The shapes that `--full` runs. They are all that differs between a GPU's run and a CPU's."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from pd_engine.doctor.check import Check, Context, ok, warning
from pd_engine.protocol.topology import Shape

LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 16_384,
    "rope_theta": 500_000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
SMALL_LLAMA = LLAMA_8B | {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "max_position_embeddings": 2048,
}


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    """The model's `config.json`."""
    prompts: tuple[int, ...]
    """The lengths of the prompts whose logprobs and tokens are checked."""
    batches: tuple[int, ...]
    context_tokens: int
    """Of each sequence in a timed decode step."""
    prefill_tokens: int
    matrix_size: int
    copy_bytes: int
    """With `matrix_size`, large enough that the device's caches and launches do not count."""
    compiled: int
    """For how many of the timed steps `transformers` is compiled."""
    topologies: tuple[tuple[Shape, Shape], ...]
    """Pairs of a prefill and a decode worker, at least one of which has several ranks."""

    @property
    def name(self) -> str:
        shape = "8B" if self.config["hidden_size"] == LLAMA_8B["hidden_size"] else "small"
        return f"the {shape} Llama shape with {self.config['num_hidden_layers']} layers"

    def with_at_most(self, layers: int) -> "Workload":
        layers = min(layers, self.config["num_hidden_layers"])
        return replace(self, config=self.config | {"num_hidden_layers": layers})


_TOPOLOGIES = (
    (Shape(1, 1), Shape(2, 1)),
    (Shape(2, 1), Shape(1, 2)),
    (Shape(4, 1), Shape(2, 2)),
    (Shape(2, 2), Shape(4, 1)),
)
_FOR_CPU = Workload(
    config=SMALL_LLAMA,
    prompts=(1, 17, 65, 300),
    batches=(1, 4, 8),
    context_tokens=128,
    prefill_tokens=512,
    matrix_size=256,
    copy_bytes=2**26,
    compiled=1,
    topologies=_TOPOLOGIES[:1],
)
_FOR_GPU = Workload(
    config=LLAMA_8B,
    prompts=(1, 17, 65, 300, 2500),
    batches=(1, 32, 256),
    context_tokens=1024,
    prefill_tokens=8192,
    matrix_size=8192,
    copy_bytes=2**31,
    compiled=4,
    topologies=_TOPOLOGIES,
)


def workload_for(context: Context) -> Workload:
    if not context.cuda:
        return _FOR_CPU
    memory = torch.cuda.get_device_properties(0).total_memory
    return workload_for_gpus(torch.cuda.device_count(), memory)


def workload_for_gpus(count: int, memory_bytes: int) -> Workload:
    # A layer costs up to 2 GB, between its weights and the KV of the largest timed batch. So a GPU
    # of 80 GB takes all 32 layers, and a smaller one takes fewer layers of the same width.
    layers = max(2, int((memory_bytes / 1e9 - 16) / 2))
    fitting = tuple(pair for pair in _TOPOLOGIES if all(shape.ranks <= count for shape in pair))
    return replace(_FOR_GPU, topologies=fitting).with_at_most(layers)


def against_target(
    context: Context, name: str, found: str, target: str, met: bool, remedy: str, **figures: float
) -> Check:
    """A missed target is a warning, since the tokens are right all the same."""
    if not context.cuda:
        return ok(name, f"{found}; the target, {target}, is for a GPU", **figures)
    if met:
        return ok(name, f"{found}; the target, {target}, is met", **figures)
    return warning(name, f"{found}; the target, {target}, is missed", remedy, **figures)
