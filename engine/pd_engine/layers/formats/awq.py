"""AWQ's GEMM layout. Its scaling of the activations is already folded into the other weights."""

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.scheme import Code
from pd_engine.layers.formats.grid import Grid
from pd_engine.layers.formats.interface import Matrix, Storage, WeightFormat
from pd_engine.layers.formats.names import Modules, is_head
from pd_engine.layers.formats.plain import Plain
from pd_engine.layers.formats.stored import Stored, group_size

_ORDER = 0, 4, 1, 5, 2, 6, 3, 7


def read_awq(options: Options) -> WeightFormat:
    for key in "bits", "w_bit":
        options.only(key, 4)
    for key in "version", "format", "checkpoint_format":
        options.only(key, "gemm", "GEMM")
    options.only("zero_point", True)
    if options.fields.get("backend") == "llm-awq":
        raise options.refusal("backend", "is not implemented; only AutoAWQ's layout is")
    group = group_size(
        options, "q_group_size" if "q_group_size" in options.fields else "group_size"
    )

    def packed(suffix: str, columns: int | None) -> Grid:
        return Grid(
            suffix, "int32", (1, columns), transposed=True, packed="rows", bits=4, order=_ORDER
        )

    scales = Grid(".scales", "float16", (1, group), transposed=True)
    stored = Stored(Code.INT4, packed(".qweight", 1), scales, packed(".qzeros", group))
    left_plain = Modules.listed(options, "modules_to_not_convert")

    def storage_of(matrix: Matrix) -> Storage:
        return Plain() if is_head(matrix) or matrix.stack or matrix in left_plain else stored

    return WeightFormat(f"AWQ {stored.scheme}", storage_of)
