"""Times each native CPU kernel against the torch one, and against what memory allows.

The shapes are SmolLM2-135M's. Each kernel cycles through more weights or KV than the caches hold,
as it does in a real step, and the best of several rounds counts.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from pd_engine.kernels.interface import Batch, Kernels
from pd_engine.kernels.native import NativeKernels, instruction_sets
from pd_engine.kernels.portable import TorchKernels

HIDDEN, MLP, VOCABULARY, LAYERS = 576, 1536, 49152, 30
HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE = 9, 3, 64, 16
QKV = (HEADS + 2 * KV_HEADS) * HEAD_SIZE
UNCACHED_BYTES = 256 << 20


@dataclass(frozen=True)
class Work:
    """The same call on different memory, with the bytes and arithmetic that one call needs."""

    calls: Sequence[Callable[[], object]]
    size: int
    flops: int = 0

    def seconds(self, rounds: int) -> float:
        def once() -> float:
            start = time.perf_counter()
            for call in self.calls:
                call()
            return time.perf_counter() - start

        return min(once() for _ in range(rounds)) / len(self.calls)


def linear(outputs: int, inputs: int, tokens: int, kernels: Kernels, dtype: torch.dtype) -> Work:
    x, weight = torch.randn(tokens, inputs, dtype=dtype), torch.randn(outputs, inputs, dtype=dtype)
    copies = range(UNCACHED_BYTES // weight.nbytes if tokens < 100 else LAYERS)
    if outputs == 2 * MLP:
        calls = [
            partial(kernels.gated_linear, x, kernels.pack_gated(*weight.chunk(2))) for _ in copies
        ]
    else:
        calls = [partial(kernels.linear, x, kernels.pack(weight.clone())) for _ in copies]
    return Work(calls, weight.nbytes, 2 * tokens * weight.numel())


def norm(tokens: int, kernels: Kernels, dtype: torch.dtype) -> Work:
    x, residual = torch.randn(2, tokens, HIDDEN, dtype=dtype)
    return Work([partial(kernels.add_rms_norm, x, residual, x[0], 1e-5)] * LAYERS, 0)


def attention(sequences: int, new: int, length: int, kernels: Kernels, dtype: torch.dtype) -> Work:
    width = -(-length // BLOCK_SIZE)
    tables = torch.randperm(sequences * width, dtype=torch.int32).view(sequences, width)
    positions = torch.arange(length - new, length, dtype=torch.int32)
    batch = Batch(
        positions=positions.repeat(sequences),
        slots=(tables[:, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE).flatten(),
        query_starts=torch.arange(sequences + 1, dtype=torch.int32) * new,
        lengths=torch.full((sequences,), length, dtype=torch.int32),
        block_tables=tables,
        decodes=sequences if new == 1 else 0,
        max_query=new,
        max_length=length,
    )
    layer = torch.randn(tables.numel(), KV_HEADS, 1, 2, BLOCK_SIZE, HEAD_SIZE, dtype=dtype)
    pool = layer.repeat(1, 1, UNCACHED_BYTES // layer.nbytes if new == 1 else 4, 1, 1, 1)
    heads = torch.randn(sequences * new, HEADS + 2 * KV_HEADS, HEAD_SIZE, dtype=dtype)
    queries, keys, values = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    rotated, angles = heads[:, :-KV_HEADS], torch.rand(length, HEAD_SIZE // 2)
    rope = torch.cat([angles.cos(), angles.sin()], dim=1)

    def rotate_store_and_attend(cache: torch.Tensor) -> torch.Tensor:
        kernels.rotate(rotated, rope, batch.positions)
        kernels.store(keys, values, cache, batch.slots)
        return kernels.attend(queries, cache, batch, HEAD_SIZE**-0.5)

    calls = [partial(rotate_store_and_attend, cache) for cache in pool.unbind(2)]
    pairs = sequences * new * (2 * length - new + 1) // 2
    return Work(calls, layer.nbytes, 4 * pairs * HEADS * HEAD_SIZE)


def cases() -> Iterator[tuple[str, Callable[[Kernels, torch.dtype], Work]]]:
    for tokens in (1, 16, 512):
        yield f"qkv, batch {tokens}", partial(linear, QKV, HIDDEN, tokens)
        yield f"gate and up, batch {tokens}", partial(linear, 2 * MLP, HIDDEN, tokens)
        yield f"down, batch {tokens}", partial(linear, HIDDEN, MLP, tokens)
        if tokens < 100:
            yield f"logits, batch {tokens}", partial(linear, VOCABULARY, HIDDEN, tokens)
        yield f"add and norm, batch {tokens}", partial(norm, tokens)
    for sequences, length in ((1, 2000), (16, 160)):
        yield (
            f"attention, {sequences} decoding at {length}",
            partial(attention, sequences, 1, length),
        )
    for length in (512, 2048):
        yield f"attention, 512 ending at {length}", partial(attention, 1, 512, length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--instructions", choices=instruction_sets(), default=instruction_sets()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    options = parser.parse_args()
    dtype, threads = getattr(torch, options.dtype), torch.get_num_threads()
    native = NativeKernels(options.instructions, dtype, threads)

    block = torch.ones(UNCACHED_BYTES // 4)
    bandwidth = block.nbytes / Work([block.sum], block.nbytes).seconds(3 * options.rounds)
    print(f"{native.name}, {options.dtype}, {threads} threads")
    print(f"Memory is read at {bandwidth / 1e9:.1f} GB/s by torch.sum")
    print(
        f"{'':34}{'native us':>10}{'torch us':>10}{'speed-up':>10}{'of memory':>11}{'GFLOP/s':>9}"
    )
    for name, build in cases():
        if options.only in name:
            work = build(native, dtype)
            ours = work.seconds(options.rounds)
            theirs = build(TorchKernels(), dtype).seconds(options.rounds)
            share = f"{work.size / ours / bandwidth:.0%}" if work.size else ""
            rate = f"{work.flops / ours / 1e9:.0f}" if work.flops else ""
            times = f"{ours * 1e6:10.1f}{theirs * 1e6:10.1f}{theirs / ours:9.1f}×"
            print(f"{name:34}{times}{share:>11}{rate:>9}")


if __name__ == "__main__":
    main()
