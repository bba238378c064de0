"""`pd-engine inspect`: whether a model can be served, and what a rank holds, from its config alone.

It reads the config as a worker does, and adds up what the layers declare. So it knows no family and
no weight format, and it imports no torch.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from pd_engine.checkpoint.files import CONFIG_NAMES, ModelFiles, locate
from pd_engine.models.config import (
    ModelConfig,
    even_tensor_sizes,
    parse_config,
    partition_of,
    weight_bytes,
)
from pd_engine.protocol.errors import FatalError
from pd_engine.protocol.topology import Shape, shard_of


class Split(msgspec.Struct, rename="camel"):
    """One shape, and the most that any of its ranks holds."""

    tensor_parallel: int
    pipeline_parallel: int
    weight_bytes_per_rank: int
    kv_bytes_per_token_per_rank: int


class Shapes(msgspec.Struct, rename="camel"):
    """Any of these tensor parallel sizes works with any of these pipeline parallel sizes."""

    tensor_parallel: list[int]
    pipeline_parallel: list[int]
    even_splits: list[Split]


class Summary(Split):
    family: str
    weight_format: str
    dtype: str
    context_tokens: int
    weight_bytes: int
    kv_bytes_per_token: int
    shapes: Shapes
    notes: list[str]


def run(
    model: str, shape: Shape, as_json: bool, quantize: str | None = None, kv_dtype: str = "auto"
) -> int:
    """Returns the exit status."""
    try:
        summary = summarize(_find(model), shape, quantize, kv_dtype)
    except FatalError as error:
        print(error, file=sys.stderr)
        if as_json:
            _print_json({"error": {"reason": error.cause, "message": error.message}})
        return 2
    if as_json:
        _print_json(summary)
    else:
        print(_as_text(model, summary))
    return 0


def summarize(
    files: ModelFiles, shape: Shape, quantize: str | None = None, kv_dtype: str = "auto"
) -> Summary:
    fields = files.config()
    config = parse_config(fields, quantize=quantize, kv_dtype=kv_dtype)
    asked = _split(config, shape, range(shape.ranks))
    tensor = [size for size in range(1, config.heads + 1) if _works(config, Shape(size, 1))]
    pipeline = [size for size in range(1, config.layers + 1) if _works(config, Shape(1, size))]
    even = [Shape(size, shape.pipeline) for size in even_tensor_sizes(config) if size in tensor]
    # In an even split, no rank of a stage holds more than its first.
    splits = [_split(config, each, range(0, each.ranks, each.tensor)) for each in even]
    return Summary(
        **msgspec.structs.asdict(asked),
        family=fields["model_type"],
        weight_format=config.weight_format.name,
        dtype=config.dtype,
        context_tokens=config.context_tokens,
        weight_bytes=weight_bytes(config, partition_of(config, Shape(), 0)),
        kv_bytes_per_token=config.geometry(1).block_bytes,
        shapes=Shapes(tensor, pipeline, splits),
        notes=config.weight_format.notes,
    )


def _find(model: str) -> ModelFiles:
    path = Path(model)
    if path.suffix == ".json":
        return ModelFiles(str(path.parent), path.parent, commit="", config_name=path.name)
    return locate(model, names=CONFIG_NAMES)


def _split(config: ModelConfig, shape: Shape, ranks: Iterable[int]) -> Split:
    geometry, weights, cells = config.geometry(1), 0, 0
    for rank in ranks:
        weights = max(weights, weight_bytes(config, partition_of(config, shape, rank)))
        shard = shard_of(geometry, shape, rank)
        cells = max(cells, len(shard.layers) * len(shard.kv_heads))
    return Split(shape.tensor, shape.pipeline, weights, cells * geometry.cell_bytes)


def _works(config: ModelConfig, shape: Shape) -> bool:
    try:
        partition_of(config, shape, 0)
    except FatalError:
        return False
    return True


def _print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def _as_text(model: str, summary: Summary) -> str:
    shapes, shape = summary.shapes, f"{summary.tensor_parallel} × {summary.pipeline_parallel}"
    weights, kv = _size(summary.weight_bytes_per_rank), _size(summary.kv_bytes_per_token_per_rank)
    facts = {
        "Family": summary.family,
        "Weight format": f"{summary.weight_format}, {summary.dtype}",
        "Context": f"{summary.context_tokens:,} tokens",
        "Weights": f"{_size(summary.weight_bytes)}, and {weights} on the largest rank",
        "KV per token": f"{_size(summary.kv_bytes_per_token)}, and {kv} on the largest rank",
        "tensorParallel": _sizes(shapes.tensor_parallel),
        "pipelineParallel": _sizes(shapes.pipeline_parallel),
    }
    lines = [f"{model} can be served with tensorParallel × pipelineParallel = {shape}.", ""]
    lines += [f"{label:<18}{value}" for label, value in facts.items()]
    lines += [f"{'Note':<18}{note}" for note in summary.notes]

    row = "{:<12}{:>6}{:>18}{:>27}".format
    lines += ["", row("Even split", "Ranks", "Weights per rank", "One context's KV per rank")]
    for split in shapes.even_splits:
        tensor, pipeline = split.tensor_parallel, split.pipeline_parallel
        context = split.kv_bytes_per_token_per_rank * summary.context_tokens
        sizes = _size(split.weight_bytes_per_rank), _size(context)
        lines.append(row(f"{tensor} × {pipeline}", tensor * pipeline, *sizes))
    return "\n".join(lines)


def _sizes(sizes: list[int]) -> str:
    return f"1 to {sizes[-1]}" if sizes[-1] == len(sizes) > 1 else ", ".join(map(str, sizes))


def _size(count: int) -> str:
    for unit, size in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
