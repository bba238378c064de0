"""The formats of `compressed-tensors`, in which LLM Compressor writes integers, FP8 and FP4."""

import re
from dataclasses import replace

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.scheme import Code
from pd_engine.layers.formats import stored
from pd_engine.layers.formats.grid import Grid
from pd_engine.layers.formats.interface import Matrix, Storage, WeightFormat
from pd_engine.layers.formats.names import expression, spellings
from pd_engine.layers.formats.plain import Plain
from pd_engine.layers.formats.stored import CHANNEL, TENSOR, Stored

_UNPACKED = "naive-quantized", "int-quantized", "float-quantized"
_FORMATS = {
    ("int", 4): ("pack-quantized", *_UNPACKED),
    ("int", 8): ("pack-quantized", *_UNPACKED),
    ("float", 4): ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    ("float", 8): (*_UNPACKED, "mxfp8-quantized"),
}
_WEIGHT_KEYS = {
    *("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "dynamic"),
    *("actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}


class _Targets:
    """Names in full, and regular expressions after `re:`."""

    def __init__(self, options: Options, key: str) -> None:
        self.names = set(options.get(key, list[str], []))
        self._patterns: list[re.Pattern[str]] = [
            expression(options, key, name[3:]) for name in self.names if name.startswith("re:")
        ]

    def closeness(self, matrix: Matrix) -> int:
        """A matrix belongs to the group that names it most exactly. 0 means not at all."""
        names = spellings(matrix)
        if not self.names.isdisjoint(names):
            return 3
        if any(pattern.match(name) for pattern in self._patterns for name in names):
            return 2
        return "Linear" in self.names


def read_compressed_tensors(options: Options) -> WeightFormat:
    options.only("transform_config", {})
    options.only("moe_sparsity_config", {})
    options.section("sparsity_config").only("format", "dense")
    if not (options.fields.get("config_groups") or options.fields.get("kv_cache_scheme")):
        raise options.refusal("config_groups", "must say how the weights are quantized")
    sections, groups, activations = options.section("config_groups"), [], False
    for name in sections.fields:
        group = sections.section(name)
        activations |= any(group.fields.get(f"{end}_activations") for end in ("input", "output"))
        if group.fields.get("weights") is not None:
            targets = _Targets(group, "targets")
            if "Embedding" in targets.names or targets.closeness(_EMBEDDING) > 1:
                raise group.refusal("targets", "quantizes the embedding, which is not implemented")
            stating = group if group.fields.get("format") else options
            groups.append((targets, _stored(group.section("weights"), stating)))
    ignored = _Targets(options, "ignore")

    def storage_of(matrix: Matrix) -> Storage:
        closeness = [targets.closeness(matrix) for targets, _ in groups]
        if matrix.stack or not any(closeness) or ignored.closeness(matrix):
            return Plain()
        return groups[closeness.index(max(closeness))][1]

    schemes = ", ".join(dict.fromkeys(str(each.scheme) for _, each in groups))
    return WeightFormat(
        f"compressed-tensors {schemes or 'plain'}",
        storage_of,
        rounds_activations=activations,
        rounds_kv=bool(options.fields.get("kv_cache_scheme")),
        splits_experts=bool(groups),
    )


_EMBEDDING = Matrix.by_rows("model.embed_tokens", 1, 1, range(1))


def _stored(weights: Options, stating: Options) -> Stored:
    """`stating` is the section that names the format."""
    for key in sorted(weights.fields.keys() - _WEIGHT_KEYS):
        weights.only(key)
    weights.only("type", "int", "float")
    weights.only("num_bits", 4, 8)
    weights.only("dynamic", False)
    weights.only("actorder", False, "weight", "static", True, "group", "dynamic")
    kind, bits = weights.get("type", str, "int"), weights.get("num_bits", int, 8)
    stating.only("format", *_FORMATS[kind, bits])
    layout, cell = stating.get("format", str), _cell(weights)
    if kind == "int":
        return _integers(weights, bits, cell, packed=layout == "pack-quantized")

    weights.only("symmetric", True)
    weights.only("actorder", False, "weight", "static")
    if layout in _UNPACKED:
        return stored.fp8(cell)
    if layout == "nvfp4-pack-quantized":
        group = weights.positive("group_size", int)
        nvfp4 = stored.nvfp4(".weight_packed", ".weight_global_scale", group)
        return replace(nvfp4, factor_divides=True)
    weights.only("group_size", 32)
    return stored.mxfp4(".weight_packed") if bits == 4 else stored.mxfp8()


def _cell(weights: Options) -> tuple[int | None, int | None]:
    weights.only("strategy", "tensor", "channel", "group", "tensor_group", "block")
    size = weights.get("group_size", int, 0)
    match weights.get("strategy", str, "group" if size > 0 else "channel" if size else "tensor"):
        case "tensor":
            return TENSOR
        case "channel":
            return CHANNEL
        case "block":
            return stored.block_size(weights, "block_structure")
        case _:
            return 1, weights.positive("group_size", int)


def _integers(
    weights: Options, bits: int, cell: tuple[int | None, int | None], packed: bool
) -> Stored:
    code = Code.INT4 if bits == 4 else Code.INT8
    # Packing has already moved the signed numbers up by half their range.
    signed = Grid(".weight", "int8", offset=8 if bits == 4 else -128)
    codes = Grid(".weight_packed", "int32", packed="columns", bits=bits) if packed else signed
    zeros = replace(signed, suffix=".weight_zero_point", cell=cell)
    if packed and cell[0] == 1:
        zeros = Grid(zeros.suffix, "int32", cell, packed="rows", bits=bits)
    grouped = cell[0] == 1 and cell[1] is not None
    return Stored(
        code,
        codes,
        Grid(".weight_scale", "bfloat16" if grouped else "float32", cell),
        None if weights.get("symmetric", bool, True) else zeros,
        group_index=".weight_g_idx" if grouped else None,
        shuffled=grouped and weights.fields.get("actorder") in (True, "group", "dynamic"),
        shape_suffix=".weight_shape" if packed else None,
    )
