"""Seeded inputs for the kernels' tests, laid out as awkwardly as the interface allows."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from pd_engine.kernels.interface import Batch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
PADDING = (0, 0)


def assert_close(actual, expected):
    """Compares with a float32 result, within what the dtype of `actual` can hold."""
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(
        actual.float(), expected.float(), rtol=tolerance, atol=tolerance, equal_nan=True
    )


@dataclass(frozen=True)
class AttentionCase:
    qkv: torch.Tensor
    rope: torch.Tensor
    pool: torch.Tensor
    """Two layers of KV, NaN wherever no sequence has written."""
    batch: Batch

    @property
    def cache(self):
        return self.pool[:, :, 1]

    def copy(self, dtype=None):
        return replace(self, qkv=self.qkv.to(dtype, copy=True), pool=self.pool.to(dtype, copy=True))

    def run(self, kernels):
        """Rotates, stores and attends, on views of one tensor as a model does."""
        cache, batch = self.cache, self.batch
        kv_heads, head_size = cache.shape[1], cache.shape[4]
        heads = self.qkv.clone().unflatten(1, (-1, head_size))
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
        kernels.rotate(heads[:, :-kv_heads], self.rope, batch.positions)
        kernels.store(keys, values, cache, batch.slots)
        return kernels.attend(queries, cache, batch, head_size**-0.5)


def attention_case(sequences, dtype, *, heads, kv_heads, head_size, block_size, device="cpu"):
    """`sequences` holds a pair for each: the tokens already cached, and this step's."""
    sequences = sorted(sequences, key=lambda pair: pair[1] > 1)
    lengths = [cached + new for cached, new in sequences]
    needs = [-(-length // block_size) for length in lengths]
    free = torch.randperm(sum(needs) + 2).tolist()
    pool = torch.full((len(free), kv_heads, 2, 2, block_size, head_size), torch.nan, dtype=dtype)
    tables = torch.full((len(sequences), max(needs) + 1), free.pop())
    positions, slots = [], []
    for table, need, (cached, new) in zip(tables, needs, sequences, strict=True):
        table[:need] = torch.tensor([free.pop() for _ in range(need)])
        old, fresh = torch.arange(cached + new).split([cached, new])
        history = torch.randn(cached, kv_heads, 2, head_size, dtype=dtype)
        pool[table[old // block_size], :, 1, :, old % block_size] = history
        positions += fresh.tolist() or [0]
        slots += (table[fresh // block_size] * block_size + fresh % block_size).tolist() or [-1]

    def int32(values):
        return torch.as_tensor(values, dtype=torch.int32, device=device)

    counts = [max(new, 1) for _, new in sequences]
    batch = Batch(
        positions=int32(positions),
        slots=int32(slots),
        query_starts=int32([0, *accumulate(counts)]),
        lengths=int32(lengths),
        block_tables=int32(tables),
        decodes=counts.count(1),
        max_query=max(counts),
        max_length=max(lengths) + 3,
    )
    angles = torch.rand(max(lengths) + 1, head_size // 2) * 2 * torch.pi
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)
    qkv = torch.randn(len(slots), (heads + 2 * kv_heads) * head_size, dtype=dtype)
    return AttentionCase(qkv.to(device), rope.to(device), pool.to(device), batch)


def random_attention_case(seed, dtype, *, longest=300, device="cpu"):
    """Any mix of decodes, whole prompts, later chunks and padding."""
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
    return attention_case(
        sequences,
        dtype,
        heads=kv_heads * choose.choice([1, 2, 3, 4, 7]),
        kv_heads=kv_heads,
        head_size=choose.choice([2, 8, 22, 64, 80, 128]),
        block_size=choose.choice([1, 4, 7, 16, 32, 128]),
        device=device,
    )
