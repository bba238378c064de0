"""Records the kernel calls that a model's layers make, so that C can repeat them in one call.

Between two kernels Python would take a few microseconds, with its caches cold from the weights that
have just streamed through them, and the other threads idle.

The layers run once, on stand-in tensors, and nothing is computed. Weights are recorded by address.
Activations are recorded as places in buffers, which each step allocates for its number of tokens.
Where the layers call `all_reduce`, the replay returns to Python for it, and then goes on.
"""

import logging
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pd_engine.kernels import _native
from pd_engine.kernels.interface import FP8, AllReduce, Batch, KVShape
from pd_engine.kernels.native_calls import Call, batch_fields, cache_fields, in_place

log = logging.getLogger(__name__)

_TOKENS = 3
"""Of the stand-in batch. More than one, so that every tensor's token stride shows."""
_GIVEN_BUFFERS = 4
"""A step brings buffer 0, which is all of memory, then the hidden states, positions and slots."""


class _NotReplayableError(Exception):
    pass


class _Segment(NamedTuple):
    """The calls up to an all-reduce, or up to the end."""

    calls: bytes
    reduced_buffer: int | None


class NativeReplay:
    def __init__(
        self,
        variant: object,
        segments: list[_Segment],
        row_bytes: list[int],
        weights: list[Tensor | None],
        like: tuple[torch.dtype, int, KVShape],
    ) -> None:
        self._variant, self._segments = variant, segments
        self._reduced = {number for _, number in segments if number is not None}
        self.row_bytes = row_bytes
        """What each of the buffers that a step allocates holds for one token."""
        self._weights = weights  # the calls hold only their addresses
        self._dtype, self._hidden_size, self._kv_shape = like

    def __call__(self, hidden: Tensor, batch: Batch, cache: Tensor, all_reduce: AllReduce) -> None:
        tokens, (_, kv_heads, layers, parts, _, head_size) = len(batch.positions), cache.shape
        if (kv_heads, layers, head_size, parts, cache.dtype is FP8) != self._kv_shape:
            raise ValueError(f"a cache of {list(cache.shape)} does not fit {self._kv_shape}")
        buffers = [
            in_place(hidden, self._dtype, (tokens, self._hidden_size)),
            in_place(batch.positions, torch.int32, (tokens,)),
            in_place(batch.slots, torch.int32, (tokens,)),
            *[torch.empty(tokens, size, dtype=torch.uint8) for size in self.row_bytes],
        ]
        step = (
            tokens,
            array("L", [0, *[buffer.data_ptr() for buffer in buffers]]).tobytes(),
            cache_fields(cache.select(2, 0), self._dtype),
            cache.stride(2),
            batch_fields(batch),
        )
        reduced = {number: buffers[number - 1].view(self._dtype) for number in self._reduced}
        for calls, number in self._segments:
            _native.run(self._variant, calls, *step)
            if number is not None:
                all_reduce(reduced[number])


class Recording:
    """While the layers run, the kernels allocate with `empty` and hand each call to `append`."""

    def __init__(
        self, variant: object, dtype: torch.dtype, hidden_size: int, kv_shape: KVShape
    ) -> None:
        self._variant, self._like = variant, (dtype, hidden_size, kv_shape)
        self._guard = _OnlyViews()
        self._calls: list[Call] = []
        self._reductions: list[tuple[int, Tensor]] = []
        """For each all-reduce, how many calls come before it, and its activation."""
        self._activations: dict[int, Tensor] = {}
        """By the address of their memory, which is never reused, since they are all kept."""

        def indices(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32)

        self._hidden = self.empty((_TOKENS, hidden_size), dtype)
        self._batch = Batch(
            positions=self.empty((_TOKENS,), torch.int32),
            slots=self.empty((_TOKENS,), torch.int32),
            query_starts=indices(2),
            lengths=indices(1),
            block_tables=indices(1, 1),
            decodes=0,
            max_query=_TOKENS,
            max_length=_TOKENS,
        )
        kv_heads, layers, head_size, parts, fp8 = kv_shape
        self._cache = torch.empty(
            2, kv_heads, layers, parts, 2, head_size, dtype=FP8 if fp8 else dtype
        )

    def replay_of(
        self, layers: Callable[[Tensor, Batch, Tensor, AllReduce], None]
    ) -> NativeReplay | None:
        try:
            with self._guard:
                layers(self._hidden, self._batch, self._cache, self._all_reduce)
            buffers, row_bytes = self._assign_buffers()
            calls = [self._encoded(call, buffers) for call in self._calls]
        except _NotReplayableError as reason:
            log.info("The layers run one kernel call at a time, because %s", reason)
            return None
        weights = [weight for call in self._calls for weight in call.weights]
        segments, start = [], 0
        for end, x in self._reductions:
            segments.append(_Segment(b"".join(calls[start:end]), buffers[_memory(x)]))
            start = end
        segments.append(_Segment(b"".join(calls[start:]), None))
        return NativeReplay(self._variant, segments, row_bytes, weights, self._like)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._guard.allocating = True
        tensor = torch.empty(shape, dtype=dtype)
        self._guard.allocating = False
        self._activations[_memory(tensor)] = tensor
        return tensor

    def append(self, call: Call) -> None:
        name = call.operation.name.lower()
        rows = [tensor for tensor in call.activations if tensor is not None]
        if call.tokens != _TOKENS or not all(map(self._has_a_row_for_each_token, rows)):
            raise _NotReplayableError(f"{name} is given something other than a row for each token")
        if any(w is not None and _memory(w) in self._activations for w in call.weights):
            raise _NotReplayableError(f"{name} is given an activation as a weight")
        if call.batch and any(
            a is not b for a, b in zip(call.batch[:3], batch_fields(self._batch), strict=False)
        ):
            raise _NotReplayableError(f"{name} is given another batch than the step's")
        self._calls.append(call)

    def _all_reduce(self, x: Tensor) -> Tensor:
        # Only a tensor of the last call is sure to be in its buffer still, since buffers are reused.
        outputs = self._calls[-1].activations if self._calls else ()
        whole = x is self._activations.get(_memory(x)) and x.dtype == self._hidden.dtype
        if not (whole and x.dim() == 2 and any(x is tensor for tensor in outputs)):
            raise _NotReplayableError("all_reduce is given something other than a kernel's output")
        self._reductions.append((len(self._calls), x))
        return x

    def _has_a_row_for_each_token(self, tensor: Tensor) -> bool:
        whole = self._activations.get(_memory(tensor))
        if whole is None or tensor.shape[0] != _TOKENS:
            return False
        return tensor.stride(0) * tensor.element_size() == whole.nbytes // _TOKENS

    def _assign_buffers(self) -> tuple[dict[int, int], list[int]]:
        """Returns each activation's buffer, and the row bytes of those that a step must allocate.

        A buffer is used again once the last call on its activation has run, so all layers share a
        few buffers, which stay in the processor's caches.
        """
        uses = [[_memory(t) for t in call.activations if t is not None] for call in self._calls]
        last_use = {memory: index for index, used in enumerate(uses) for memory in used}
        given = self._hidden, self._batch.positions, self._batch.slots
        buffers = {_memory(tensor): number for number, tensor in enumerate(given, 1)}
        row_bytes: list[int] = []
        free: defaultdict[int, list[int]] = defaultdict(list)
        for index, used in enumerate(uses):
            sizes = {memory: self._activations[memory].nbytes // _TOKENS for memory in used}
            for memory, size in sizes.items():
                if memory in buffers:
                    continue
                if not free[size]:
                    free[size].append(_GIVEN_BUFFERS + len(row_bytes))
                    row_bytes.append(size)
                buffers[memory] = free[size].pop()
            for memory, size in sizes.items():
                if last_use[memory] == index and buffers[memory] >= _GIVEN_BUFFERS:
                    free[size].append(buffers[memory])
        return buffers, row_bytes

    def _encoded(self, call: Call, buffers: dict[int, int]) -> bytes:
        return call.encoded(
            [0 if t is None else buffers[_memory(t)] for t in call.activations],
            [0 if t is None else t.data_ptr() - _memory(t) for t in call.activations],
            self._layer_of(call.cache[0]) if call.cache else 0,
        )

    def _layer_of(self, view: Tensor) -> int:
        layer = int(view.storage_offset()) // self._cache.stride(2)
        if layer >= self._cache.shape[2] or not view.is_set_to(self._cache.select(2, layer)):
            raise _NotReplayableError("attention is given something other than a layer's cache")
        return layer


class _OnlyViews(TorchDispatchMode):
    """Stops at any torch operation that computes or copies, since a replay would leave it out."""

    allocating = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler here, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.allocating:
            return func(*args, **kwargs or {})
        if func.is_view:
            result = func(*args, **kwargs or {})
            views = [result] if isinstance(result, Tensor) else result
            # Operations such as `reshape` count as views, but copy when they must.
            if all(_memory(view) == _memory(args[0]) for view in views):
                return result
        raise _NotReplayableError(f"torch's {func} runs between their kernel calls")


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
