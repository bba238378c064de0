from torch import Tensor

from pd_engine.kernels.native_calls import BatchFields, CacheFields

def variant(instructions: str, bfloat16: bool, /) -> tuple[object, int] | None: ...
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
