"""All that may differ between families."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Traits:
    architecture: str
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    """Each head's queries and keys are normalized before they are rotated."""
    sliding_window: int | None = None
    default_head_size: int | None = None
    """For a config without `head_dim`. If unset, the heads divide the hidden size."""
