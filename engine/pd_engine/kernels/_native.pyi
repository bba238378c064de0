from torch import Tensor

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
def attention(
    variant: object,
    qkv: Tensor,
    rope: Tensor,
    out: Tensor,
    heads: int,
    rope_positions: int,
    cache: tuple[Tensor, int, int, int, int, int, int, int],
    batch: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int, int, int],
    /,
) -> None: ...
