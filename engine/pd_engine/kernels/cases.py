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

from pd_engine.kernels.interface import Batch, Kernels, Prompt
from pd_engine.kernels.portable import TorchKernels

PADDING = (0, 0)
_CPU = torch.device("cpu")


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    block_size: int


@dataclass(frozen=True)
class AttentionCase:
    qkv: Tensor
    """`[tokens, heads + 2 * kv heads, head size]`"""
    rope: Tensor
    pool: Tensor
    """Two layers of KV, with NaN wherever no sequence has written."""
    batch: Batch

    @property
    def cache(self) -> Tensor:
        return self.pool[:, :, 1]

    @property
    def queries(self) -> Tensor:
        return self.qkv[:, : -2 * self.pool.shape[1]]

    @property
    def scale(self) -> float:
        return float(self.qkv.shape[2] ** -0.5)

    def copy(self, dtype: torch.dtype | None = None) -> "AttentionCase":
        return replace(self, qkv=self.qkv.to(dtype, copy=True), pool=self.pool.to(dtype, copy=True))

    def filled_cache(self, kernels: Kernels | None = None) -> Tensor:
        """Stores this step's keys and values, as `attend` needs."""
        keys, values = self.qkv[:, self.queries.shape[1] :].chunk(2, dim=1)
        (kernels or TorchKernels()).store(keys, values, self.cache, self.batch.slots)
        return self.cache

    def run(self, kernels: Kernels) -> Tensor:
        """Rotates, stores and attends, on views of one tensor as a model does."""
        case = replace(self, qkv=self.qkv.clone())
        kernels.rotate(case.qkv[:, : -self.pool.shape[1]], self.rope, self.batch.positions)
        return kernels.attend(case.queries, case.filled_cache(kernels), self.batch, self.scale)


def attention_case(
    sequences: Sequence[tuple[int, int]],
    dtype: torch.dtype,
    shape: AttentionShape,
    device: torch.device = _CPU,
) -> AttentionCase:
    """`sequences` holds a pair for each: the tokens that are already cached, and this step's."""
    heads, kv_heads, head_size, block_size = shape
    sequences = sorted(sequences, key=lambda pair: pair[1] > 1)
    lengths = [cached + new for cached, new in sequences]
    needs = [-(-length // block_size) for length in lengths]
    free = torch.randperm(sum(needs) + 2).tolist()
    pool_shape = (len(free), kv_heads, 2, 2, block_size, head_size)
    pool = torch.full(pool_shape, torch.nan, dtype=dtype, device=device)
    tables = torch.full((len(sequences), max(needs) + 1), free.pop())
    positions: list[int] = []
    slots: list[int] = []
    for table, need, (cached, new) in zip(tables, needs, sequences, strict=True):
        table[:need] = torch.tensor([free.pop() for _ in range(need)])
        old, fresh = torch.arange(cached), torch.arange(cached, cached + new)
        history = torch.randn(cached, kv_heads, 2, head_size, dtype=dtype, device=device)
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
    qkv = torch.randn(len(slots), heads + 2 * kv_heads, head_size, dtype=dtype, device=device)
    return AttentionCase(qkv, torch.cat([angles.cos(), angles.sin()], dim=1), pool, batch)


def random_attention_case(
    seed: int, dtype: torch.dtype, *, longest: int = 300, device: torch.device = _CPU
) -> AttentionCase:
    """Any mix of decodes, whole prompts, later chunks and padding, on any shape of model."""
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
    return attention_case(sequences, dtype, shape, device)
