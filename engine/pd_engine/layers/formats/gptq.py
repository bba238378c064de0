"""GPTQ, as AutoGPTQ, GPTQModel and Optimum write it, with or without activation order."""

import re
from dataclasses import replace

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.scheme import Code
from pd_engine.layers.formats.grid import Grid
from pd_engine.layers.formats.interface import Matrix, Storage, WeightFormat
from pd_engine.layers.formats.names import Modules, expression, is_head, spellings
from pd_engine.layers.formats.plain import Plain
from pd_engine.layers.formats.stored import Stored, group_size

_FORMAT_KEYS = "checkpoint_format", "format"


def read_gptq(options: Options) -> WeightFormat:
    stored, head = _stored(options), options.get("lm_head", bool, False)
    rules: list[tuple[re.Pattern[str], Storage]] = []
    dynamic = options.section("dynamic")
    for key in dynamic.fields:
        pattern = expression(options, "dynamic", key[2:] if key[:2] in ("-:", "+:") else key)
        if key.startswith("-:"):
            rules.append((pattern, Plain()))
        else:
            own = dynamic.section(key)
            rules.append((pattern, _stored(replace(own, fields={**options.fields, **own.fields}))))
    blocks = options.get("modules_in_block_to_quantize", list[list[str]], [])
    chosen = Modules(name for block in blocks for name in block)

    def storage_of(matrix: Matrix) -> Storage:
        if matrix.stack or (not head if is_head(matrix) else blocks and matrix not in chosen):
            return Plain()
        names = spellings(matrix)
        return next((own for pattern, own in rules if any(map(pattern.match, names))), stored)

    return WeightFormat(f"GPTQ {stored.scheme}", storage_of)


def _stored(options: Options) -> Stored:
    options.only("bits", 4, 8)
    for key in _FORMAT_KEYS:
        options.only(key, "gptq", "gptq_v2")
    options.only("is_marlin_format", False)
    options.only("pack_dtype", "int32")
    options.only("adapter")
    options.only("rotation")
    bits, group = options.get("bits", int), group_size(options, "group_size")
    # The first version of the format stores each zero point less one.
    second_version = "gptq_v2" in map(options.fields.get, _FORMAT_KEYS)
    ones = 0 if second_version else sum(1 << shift for shift in range(0, 32, bits))
    return Stored(
        Code.INT4 if bits == 4 else Code.INT8,
        Grid(".qweight", "int32", transposed=True, packed="columns", bits=bits),
        Grid(".scales", "float16", (1, group), transposed=True),
        Grid(
            ".qzeros", "int32", (1, group), transposed=True, packed="rows", bits=bits, offset=ones
        ),
        group_index=".g_idx",
        shuffled=options.get("desc_act", bool, False) and group is not None,
    )
