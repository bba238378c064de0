"""Random inputs for attention, laid out as awkwardly as the interface allows.

The tuning, `pd-engine doctor` and the tests all use them.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from pd_engine.kernels.attention_options import PLAIN, AttentionOptions, CacheScales, Window
from pd_engine.kernels.interface import FP8, Batch, Kernels, Prompt
from pd_engine.kernels.portable import TorchKernels

PADDING = (0, 0)
_CPU = torch.device("cpu")


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    block_size: int
    value_size: int | None = None
    """Set for a cache of latents."""
    fp8: bool = False


@dataclass(frozen=True)
class AttentionCase:
    qkv: Tensor
    """`[tokens, heads + parts * kv heads, head size]`"""
    rope: Tensor
    pool: Tensor
    """Two layers of KV, with NaN wherever no sequence has written, and before the window."""
    batch: Batch
    options: AttentionOptions = PLAIN
    interleaved: bool = False

    @property
    def cache(self) -> Tensor:
        return self.pool[:, :, 1]

    @property
    def queries(self) -> Tensor:
        return self.qkv[:, : -self.pool.shape[3] * self.pool.shape[1]]

    @property
    def scale(self) -> float:
        return float(self.qkv.shape[2] ** -0.5)

    def copy(self, dtype: torch.dtype | None = None) -> "AttentionCase":
        """An FP8 cache stays one."""
        pool = self.pool.to(FP8 if self.pool.dtype == FP8 else dtype, copy=True)
        return replace(self, qkv=self.qkv.to(dtype, copy=True), pool=pool)

    def filled_cache(self, kernels: Kernels | None = None) -> Tensor:
        """Stores this step's keys and values, as `attend` needs."""
        keys, *values = self.qkv[:, self.queries.shape[1] :].split(self.pool.shape[1], dim=1)
        scales, slots = self.options.cache_scales, self.batch.slots
        kernels = kernels or TorchKernels()
        kernels.store(keys, values[0] if values else None, self.cache, slots, scales)
        return self.cache

    def run(self, kernels: Kernels) -> Tensor:
        """Rotates, stores and attends, on views of one tensor as a model does.

        Keys for an FP8 cache are not rotated, because FP8 would magnify a difference in their last bit.
        """
        case, batch = replace(self, qkv=self.qkv.clone()), self.batch
        rotated = self.queries.shape[1] + (0 if self.pool.dtype == FP8 else self.pool.shape[1])
        kernels.rotate(case.qkv[:, :rotated], self.rope, batch.positions, self.interleaved)
        cache = case.filled_cache(kernels)
        return kernels.attend(case.queries, cache, batch, self.scale, self.options)


def attention_case(
    sequences: Sequence[tuple[int, int]],
    dtype: torch.dtype,
    shape: AttentionShape,
    device: torch.device = _CPU,
    options: AttentionOptions = PLAIN,
) -> AttentionCase:
    """`sequences` holds a pair for each: the tokens that are already cached, and this step's."""
    heads, kv_heads, head_size, block_size, value_size, fp8 = shape
    parts = 1 if value_size else 2
    sequences = sorted(sequences, key=lambda pair: pair[1] > 1)
    lengths = [cached + new for cached, new in sequences]
    needs = [-(-length // block_size) for length in lengths]
    free = torch.randperm(sum(needs) + 2).tolist()
    pool_shape = (len(free), kv_heads, 2, parts, block_size, head_size)
    pool = torch.full(pool_shape, torch.nan, dtype=dtype, device=device)
    tables = torch.full((len(sequences), max(needs) + 1), free.pop())
    positions: list[int] = []
    slots: list[int] = []
    for table, need, (cached, new) in zip(tables, needs, sequences, strict=True):
        table[:need] = torch.tensor([free.pop() for _ in range(need)])
        old = torch.arange(_first_seen(cached, options.window), cached)
        fresh = torch.arange(cached, cached + new)
        history = torch.randn(len(old), kv_heads, parts, head_size, dtype=dtype, device=device)
        pool[table[old // block_size].to(device), :, 1, :, (old % block_size).to(device)] = history
        positions += fresh.tolist() or [0]
        slots += (table[fresh // block_size] * block_size + fresh % block_size).tolist() or [-1]

    def int32(values: Sequence[int] | Tensor) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32, device=device)

    counts = [max(new, 1) for _, new in sequences]
    starts = [0, *accumulate(counts)]
    batch = Batch(
        positions=int32(positions),
        slots=int32(slots),
        query_starts=int32(starts),
        lengths=int32(lengths),
        block_tables=int32(tables),
        decodes=counts.count(1),
        max_query=max(counts),
        max_length=max(lengths) + 3,
        prompts=tuple(
            Prompt(row, starts[row], new)
            for row, (cached, new) in enumerate(sequences)
            if new > 1 and not cached
        ),
    )
    angles = torch.rand(max(lengths) + 1, head_size // 2, device=device) * 2 * torch.pi
    qkv = torch.randn(len(slots), heads + parts * kv_heads, head_size, dtype=dtype, device=device)
    rope, pool = torch.cat([angles.cos(), angles.sin()], dim=1), pool.to(FP8) if fp8 else pool
    return AttentionCase(qkv, rope, pool, batch, replace(options, value_size=value_size))


def _first_seen(position: int, window: Window | None) -> int:
    if window is None:
        return 0
    return position - (position % window.size if window.chunked else min(position, window.size - 1))


def random_attention_case(
    seed: int,
    dtype: torch.dtype,
    *,
    longest: int = 300,
    device: torch.device = _CPU,
    plain: bool = True,
) -> AttentionCase:
    """Any mix of decodes, whole prompts, later chunks and padding, on any shape of model.

    Unless it is `plain`, it also has any mix of the options.
    """
    choose = random.Random(seed)
    torch.manual_seed(seed)
    sequences = [
        choose.choice(
            [
                (choose.randrange(longest), 1),
                (0, choose.randint(1, longest // 2)),
                (choose.randrange(longest), choose.randint(2, longest // 4)),
                PADDING,
            ]
        )
        for _ in range(choose.randint(1, 5))
    ]
    kv_heads = choose.randint(1, 3)
    shape = AttentionShape(
        heads=kv_heads * choose.choice([1, 2, 3, 4, 7]),
        kv_heads=kv_heads,
        head_size=choose.choice([2, 8, 22, 64, 80, 128]),
        block_size=choose.choice([1, 4, 7, 16, 32, 128]),
    )
    if plain:
        return attention_case(sequences, dtype, shape, device)

    fp8, latent, window, cap, sinks, scales, interleaved = choose.choices([False, True], k=7)
    size = choose.choice([1, choose.randint(2, longest // 4), choose.randint(2, longest)])
    shape = shape._replace(
        fp8=fp8, value_size=choose.randint(1, shape.head_size) if latent else None
    )
    options = AttentionOptions(
        window=Window(size, chunked=choose.random() < 0.5) if window else None,
        soft_cap=1.5 if cap else None,
        sinks=2 * torch.randn(shape.heads, device=device) if sinks else None,
        query_scales=0.5 + torch.rand(2 * longest, device=device) if scales else None,
        cache_scales=CacheScales(0.7, 0.7 if latent else 1.3) if fp8 else CacheScales(),
    )
    case = attention_case(sequences, dtype, shape, device, options)
    return replace(case, interleaved=interleaved)
