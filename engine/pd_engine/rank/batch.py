"""Lays a step's sequences out as one flat batch, which reaches the device in a single copy."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pd_engine.kernels.interface import Batch
from pd_engine.rank.device import upload

_ALIGNMENT = 16
"""Triton compiles a kernel anew for a pointer or a stride that is not a multiple of this."""


class Span(NamedTuple):
    """The tokens of one sequence that a step computes, and all of that sequence's blocks."""

    start: int
    tokens: list[int]
    blocks: "array[int]"


def aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def lay_out(
    spans: Sequence[Span], block_size: int, device: torch.device, padding: int = 0
) -> tuple[Tensor, Batch]:
    """Returns the token ids and their batch. Spans of one token must come first.

    `padding` adds that many empty sequences of one token, after spans that all have one token.
    """
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    starts, lengths = [0], []
    for start, fresh, blocks in spans:
        places = range(start, start + len(fresh))
        tokens += fresh
        positions += places
        slots += [blocks[p // block_size] * block_size + p % block_size for p in places]
        starts.append(len(tokens))
        lengths.append(places.stop)
    if padding:
        starts += range(len(tokens) + 1, len(tokens) + padding + 1)
        for column, filler in ((tokens, 0), (positions, 0), (slots, -1), (lengths, 0)):
            column.extend([filler] * padding)

    columns = (tokens, positions, slots, starts, lengths)
    width = aligned(max((len(span.blocks) for span in spans), default=1))
    stride = aligned(len(tokens) + 1)
    flat = np.zeros(len(columns) * stride + len(lengths) * width, np.int32)
    for row, column in enumerate(columns):
        flat[row * stride : row * stride + len(column)] = column
    tables = flat[len(columns) * stride :].reshape(-1, width)
    for table, span in zip(tables, spans, strict=False):
        table[: len(span.blocks)] = span.blocks

    sent = upload(flat, device)
    views = [sent[row * stride : row * stride + len(column)] for row, column in enumerate(columns)]
    return views[0], Batch(
        positions=views[1],
        slots=views[2],
        query_starts=views[3],
        lengths=views[4],
        block_tables=sent[len(columns) * stride :].view(-1, width),
        decodes=sum(len(span.tokens) == 1 for span in spans) + padding,
        max_query=max((len(span.tokens) for span in spans), default=1),
        max_length=max(lengths),
    )
