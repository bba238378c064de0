"""Lays a step's sequences out as one flat batch, which reaches the device in a single copy."""

from array import array
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from pd_engine.kernels.interface import Batch, Prompt
from pd_engine.kernels.streams import upload

_ALIGNMENT = 16
"""Triton compiles a kernel anew for a pointer or a stride that is not a multiple of this."""


class SequenceTokens(Struct, gc=False):
    """The tokens of one sequence that a step computes, and that sequence's whole block table."""

    start: int
    tokens: list[int]
    block_table: "array[int]"


def aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def lay_out(
    sequences: Sequence[SequenceTokens], block_size: int, device: torch.device, size: int = 0
) -> tuple[Tensor, Batch]:
    """Returns the token ids and their batch. Sequences of one token must come first.

    With `size`, the batch is padded to that many tokens and that many sequences, as a graph needs.
    """
    token_lists = [sequence.tokens for sequence in sequences]
    block_tables = [sequence.block_table for sequence in sequences]
    counts = np.fromiter(map(len, token_lists), np.int32, len(sequences))
    real = int(counts.sum())
    tokens, rows = size or real, size or len(sequences)
    width, stride = aligned(max(map(len, block_tables), default=1)), aligned(tokens + 1)

    flat = np.zeros(5 * stride + rows * width, np.int32)
    ids, positions, slots, starts, lengths = flat[: 5 * stride].reshape(5, stride)
    tables = flat[5 * stride :]
    joined = b"".join([table.tobytes().ljust(4 * width, b"\0") for table in block_tables])
    tables[: len(sequences) * width] = np.frombuffer(joined, np.int32)

    ids[:real] = np.fromiter(chain.from_iterable(token_lists), np.int32, real)
    ends = starts[1 : len(sequences) + 1] = counts.cumsum()
    lengths[: len(sequences)] = counts + np.array([each.start for each in sequences], np.int32)
    owners = np.arange(len(sequences)).repeat(counts)
    positions[:real] = np.arange(real) + (lengths[: len(sequences)] - ends)[owners]
    blocks, offsets = np.divmod(positions[:real], block_size)
    slots[:real] = tables[owners * width + blocks] * block_size + offsets
    if size:
        slots[real:] = -1
        starts[len(sequences) :] = np.arange(real, real + stride - len(sequences)).clip(max=size)

    decodes = int(np.count_nonzero(counts == 1))
    sent = upload(flat, device)
    columns = sent[: 5 * stride].view(5, stride)
    return columns[0, :tokens], Batch(
        positions=columns[1, :tokens],
        slots=columns[2, :tokens],
        query_starts=columns[3, : rows + 1],
        lengths=columns[4, :rows],
        block_tables=sent[5 * stride :].view(rows, width),
        decodes=rows if decodes == len(sequences) else decodes,
        max_query=int(counts.max(initial=1)),
        max_length=int(lengths.max()),
        prompts=tuple(
            Prompt(row, int(starts[row]), int(counts[row]))
            for row in range(decodes, len(sequences))
            if sequences[row].start == 0
        ),
    )
