from torch import Tensor

from pd_engine.kernels.native_calls import BatchFields, CacheFields

def instruction_sets() -> dict[str, tuple[object, object, int]]:
    """For each that this CPU has, fastest first: bfloat16's build, float32's, and a panel's rows."""

def grow_pool(threads: int, /) -> int: ...
def pack(
    variant: object, weight: Tensor, up: Tensor | None, packed: Tensor, outputs: int, inputs: int, /
) -> None: ...
def run(
    variant: object,
    calls: bytes,
    tokens: int,
    buffers: bytes,
    cache: CacheFields | None,
    cache_layer_stride: int,
    batch: BatchFields | None,
    /,
) -> None: ...
