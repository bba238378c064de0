"""Which of a model's layers attend only within a window, and how long that window is."""

from collections.abc import Callable

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.attention_options import Window

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
"""The entries of `layer_types` that are implemented."""

_LONGEST = 2**30
"""No context is this long, so a longer window means the same, and this one fits in 32 bits."""


def sliding_window(options: Options, default: int | None = None) -> Window | None:
    """`default` is for a config that lacks the key. `null` always means that there is no window."""
    return _window(options, "sliding_window", default, chunked=False)


def chunked_window(options: Options, default: int | None = None) -> Window | None:
    return _window(options, "attention_chunk_size", default, chunked=True)


class Windows:
    """`layer_types` names the layers that have the window. Without it, `by_default` decides."""

    def __init__(
        self,
        options: Options,
        window: Window | None,
        by_default: Callable[[int], bool] = lambda number: True,
    ) -> None:
        self._window, self._by_default = window, by_default
        self._types = options.get("layer_types", list[str], [])
        if self._types and len(self._types) < (layers := options.get("num_hidden_layers", int)):
            raise options.refusal("layer_types", f"does not cover the {layers} layers")
        if window is None and {SLIDING, CHUNKED} & {*self._types}:
            raise options.refusal("layer_types", "names layers with a window, but none is set")

    def of(self, number: int) -> Window | None:
        windowed = self._types[number] != FULL if self._types else self._by_default(number)
        return self._window if windowed else None


def qwen_windows(options: Options) -> Windows:
    """With `use_sliding_window`, the layers from `max_window_layers` on have a window."""
    if not options.get("use_sliding_window", bool, False):
        return Windows(options, None)
    first = options.get("max_window_layers", int, 28)
    return Windows(options, sliding_window(options, 4096), lambda number: number >= first)


def _window(options: Options, key: str, default: int | None, chunked: bool) -> Window | None:
    if options.fields.get(key, default) is None:
        return None
    return Window(min(options.positive(key, int, default), _LONGEST), chunked)
