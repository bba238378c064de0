"""What `model.quantize` and an FP8 cache cost in accuracy, and what the former gains in speed.

The divergence is the mean, over each token of a passage, of the KL divergence from the plain model
in float32. Quantized weights run in bfloat16, as they are served, and the FP8 cache in float32. The
passages are from the Python language reference, which every installation of Python has.
"""

import time
from array import array
from pydoc_data.topics import topics
from typing import TYPE_CHECKING, Any

from benchmarks.figure import Figure, markdown
from benchmarks.server import MODEL
from pd_engine.checkpoint.files import locate
from pd_engine.layers.formats.rounded import SCHEMES
from pd_engine.models.config import parse_config, partition_of
from pd_engine.protocol.topology import Shape

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.models.model import Model

_TOPICS = "execmodel", "objects", "comparisons", "import"
_TOKENS, _BLOCK_SIZE, _DECODES = 512, 16, 48
_VARIANTS: dict[str, dict[str, Any]] = {
    "bfloat16": {"dtype": "bfloat16"},
    **{name: {"dtype": "bfloat16", "quantize": name} for name in SCHEMES},
    "An FP8 KV cache": {"kv_dtype": "fp8"},
}


def run(rounds: int) -> list[Figure]:
    return divergences() + speeds(rounds)


def divergences() -> list[Figure]:
    """Nothing is timed, so the spread is that of the passages."""
    passages = [tokens_of(" ".join(topics[name].split()))[:_TOKENS] for name in _TOPICS]
    variants = [{"dtype": "float32"} | options for options in _VARIANTS.values()]
    return [
        Figure(f"{name}, KL divergence from float32", "nats a token", nats)
        for name, nats in zip(_VARIANTS, divergence_of_each(variants, passages), strict=True)
    ]


def tokens_of(text: str) -> list[int]:
    from tokenizers import Tokenizer

    return list(Tokenizer.from_buffer(locate(MODEL).assets()["tokenizer.json"]).encode(text).ids)


def divergence_of_each(
    variants: list[dict[str, Any]], passages: list[list[int]], scored: slice = slice(None)
) -> list[list[float]]:
    """For each variant of the model and each passage, the mean over the `scored` positions."""

    def logprobs(options: dict[str, Any]) -> "list[Tensor]":
        model = _load(**options)
        hidden = [_Stream(model).step(ids)[scored] for ids in passages]
        return [model.logits(each).float().log_softmax(1) for each in hidden]

    exact = logprobs({"dtype": "float32"})
    return [
        [
            float((p.exp() * (p - q)).sum(1).mean())
            for p, q in zip(exact, logprobs(each), strict=True)
        ]
        for each in variants
    ]


def speeds(rounds: int) -> list[Figure]:
    """Of the model's own steps in bfloat16, with no server around them."""
    models = {name: _load(dtype="bfloat16", quantize=name) for name in [None, *SCHEMES]}
    rates: dict[str | None, list[tuple[float, float]]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            rates[name].append(_rates(model))
    return [
        Figure(
            f"{name}, {work}",
            "tokens/s",
            [each[index] for each in rates[name]],
            "plain",
            [each[index] for each in rates[None]],
        )
        for index, work in enumerate(["one stream", f"a prefill of {_TOKENS}"])
        for name in SCHEMES
    ]


def _rates(model: "Model") -> tuple[float, float]:
    stream, started = _Stream(model), time.perf_counter()
    for token in range(_DECODES):
        model.logits(stream.step([token]))
    decoded = time.perf_counter()
    _Stream(model).step(list(range(_TOKENS)))
    return _DECODES / (decoded - started), _TOKENS / (time.perf_counter() - decoded)


def _load(**options: Any) -> "Model":
    import torch

    from pd_engine.checkpoint.tensors import Checkpoint
    from pd_engine.kernels.select import tuned_kernels
    from pd_engine.models.model import load_model

    files, device = locate(MODEL), torch.device("cpu")
    config = parse_config(files.config(), **options)
    kernels, whole = (
        tuned_kernels(device, getattr(torch, config.dtype)),
        partition_of(config, Shape(), 0),
    )
    return load_model(config, whole, Checkpoint(files.weights()), kernels, device, lambda x: x)


class _Stream:
    def __init__(self, model: "Model") -> None:
        from pd_engine.rank.cache import Cache

        self._table = array("i", range(_TOKENS // _BLOCK_SIZE))
        self._model, self._cache = model, Cache(model, _BLOCK_SIZE, len(self._table))
        self._length = 0

    def step(self, ids: list[int]) -> "Tensor":
        from pd_engine.rank.batch import SequenceTokens, lay_out

        sequence = SequenceTokens(self._length, ids, self._table)
        self._length += len(ids)
        inputs, batch = lay_out([sequence], _BLOCK_SIZE, self._model.device)
        return self._model.forward(inputs, batch, self._cache.blocks)


if __name__ == "__main__":
    print(markdown(run(rounds=1)))
