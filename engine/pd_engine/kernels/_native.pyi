from torch import Tensor

from pd_engine.kernels.native_arguments import AttentionJob

def variant(instructions: str, bfloat16: bool, /) -> tuple[object, int] | None: ...
def grow_pool(threads: int, /) -> int: ...
def pack(
    variant: object, weight: Tensor, up: Tensor | None, packed: Tensor, outputs: int, inputs: int, /
) -> None: ...
def linear(
    variant: object,
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    out: Tensor,
    scratch: Tensor,
    tokens: int,
    outputs: int,
    inputs: int,
    gated: bool,
    /,
) -> None: ...
def norm(
    variant: object,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    out: Tensor,
    rows: int,
    width: int,
    eps: float,
    /,
) -> None: ...
def attention(variant: object, job: AttentionJob, /) -> None: ...
def layers(
    variant: object,
    table: Tensor,
    count: int,
    width: int,
    inner_width: int,
    cache_stride: int,
    eps: float,
    residual: Tensor,
    x: Tensor,
    inner: Tensor,
    scratch: Tensor,
    attention: AttentionJob,
    /,
) -> None: ...
