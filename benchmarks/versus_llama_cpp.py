"""One aggregated worker against llama.cpp's server, at each width of the weights."""

import multiprocessing
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pydoc_data.topics import topics
from statistics import fmean
from typing import NamedTuple

from benchmarks import experts, fleet, llama_cpp, quantization
from benchmarks.figure import Figure, best_for_the_peer
from benchmarks.llama_cpp_install import converted
from benchmarks.memory import memory_bandwidth
from benchmarks.rounds import MANY_STREAMS, ONE_STREAM, PREFILL, Work, measure_rates
from benchmarks.server import CONTEXT_TOKENS, MODEL, Server
from pd_engine.checkpoint.files import locate
from pd_engine.models.config import parse_config, partition_of, weight_bytes
from pd_engine.protocol.topology import Shape


class Width(NamedTuple):
    quantize: str | None
    kind: str
    """llama.cpp's type of about that size."""

    def __str__(self) -> str:
        return self.quantize or "bfloat16"


_WIDTHS = BFLOAT16, INT8, INT4 = Width(None, "BF16"), Width("Int8", "Q8_0"), Width("Int4", "Q4_0")
_WARM_UP = Work("Warm-up", 8, 2, requests=2, streams=2)
_DECODING = Work("Decoding one stream", 4, 24, requests=1, streams=1)
_SHORTER = (
    Work("One stream, 32 in, 32 out", 32, 32, requests=1, streams=1),
    Work("16 streams, 16 in, 16 out", 16, 16, requests=16, streams=16),
    Work("Prefill of 512", 512, 1, requests=1, streams=1),
)
_CHUNK_TOKENS, _CHUNKS = 512, 4


class Comparison:
    def __init__(
        self,
        model: str,
        works: Sequence[Work],
        targets: Mapping[Width, Sequence[float]] | None = None,
        of_memory: float | None = None,
    ) -> None:
        """With `targets` it also compares accuracy, and tries both kinds of the peer's attention."""
        self.MODEL, self.__doc__ = model, f"{model} against llama.cpp, at each width."
        self._works, self._targets, self._of_memory = works, targets, of_memory

    def run(self, rounds: int) -> list[Figure]:
        figures = [figure for width in _WIDTHS for figure in self._at(width, rounds)]
        if not self._targets:
            return figures
        with _other_process() as process:
            return figures + process.submit(_divergences).result()

    def _at(self, width: Width, rounds: int) -> list[Figure]:
        file, size = converted(self.MODEL, width.kind), _weight_bytes(self.MODEL, width)
        model = {"name": self.MODEL, "dtype": "bfloat16", "quantize": width.quantize}
        model_section = model | {"maxContextTokens": CONTEXT_TOKENS}
        with ExitStack() as stack:
            name = str(width).lower()
            ours = _paused(stack.enter_context(fleet.up(name, 0, 1, model=model_section)))
            peers = [
                _paused(stack.enter_context(llama_cpp.serving(self.MODEL, width.kind, attention)))
                for attention in llama_cpp.ATTENTIONS[: 2 if self._targets else 1]
            ]
            rates = measure_rates([ours, *peers], self._works, rounds)
            figures = self._against_memory(ours, width, size, rounds)
        targets = self._targets[width] if self._targets else [1] * len(self._works)
        for work, target in zip(self._works, targets, strict=True):
            title, own = f"{width}: {work.title}", rates[ours, work]
            each = [
                Figure(title, "tokens/s", own, peer.name, rates[peer, work], at_least=target)
                for peer in peers
            ]
            figures.append(best_for_the_peer(each))
        sizes = [size / 1e6], width.kind, [file.stat().st_size / 1e6]
        return [*figures, Figure(f"{width}: weights", "MB", *sizes, at_most=1.1)]

    def _against_memory(self, ours: Server, width: Width, size: int, rounds: int) -> list[Figure]:
        if self._of_memory is None:
            return []
        rates, limits = [], []
        with _other_process() as process:
            for number in range(rounds):
                limits.append(process.submit(memory_bandwidth).result() / size)
                with ours.resumed():
                    rates.append(_DECODING.decode_rate(ours, number))
        title = f"{width}: {_DECODING.title}"
        return [
            Figure(title, "tokens/s", rates, "memory's speed", limits, at_least=self._of_memory)
        ]


def _paused(server: Server) -> Server:
    _WARM_UP.rate(server, 0)
    server.pause()
    return server


def _other_process() -> ProcessPoolExecutor:
    """Torch's threads must not stay behind in the process that times the servers."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _weight_bytes(model: str, width: Width) -> int:
    config = parse_config(locate(model).config(), "bfloat16", quantize=width.quantize)
    return weight_bytes(config, partition_of(config, Shape(), 0))


def _divergences() -> list[Figure]:
    """Each engine against its own float32, on the positions that llama.cpp's tool scores."""
    text = " ".join(
        " ".join(topics[name] for name in ("execmodel", "objects", "comparisons")).split()
    )
    ids = quantization.tokens_of(text)
    chunks = [ids[n * _CHUNK_TOKENS :][:_CHUNK_TOKENS] for n in range(_CHUNKS)]
    variants = [{"dtype": "bfloat16", "quantize": width.quantize} for width in _WIDTHS]
    ours = quantization.divergence_of_each(variants, chunks, slice(_CHUNK_TOKENS // 2, -1))
    kinds = [width.kind for width in _WIDTHS]
    theirs = llama_cpp.divergences(MODEL, kinds, text, _CHUNK_TOKENS, _CHUNKS)
    return [
        Figure(
            f"{width}: KL divergence", "nats a token", [fmean(own)], width.kind, [peer], at_most=1
        )
        for width, own, peer in zip(_WIDTHS, ours, theirs, strict=True)
    ]


SMALL = Comparison(
    MODEL,
    (ONE_STREAM, MANY_STREAMS, PREFILL),
    {BFLOAT16: (1.15, 2.2, 2.2), INT8: (1.5, 4, 4), INT4: (1.5, 3, 3)},
)
DENSE = Comparison("HuggingFaceTB/SmolLM2-1.7B-Instruct", _SHORTER, of_memory=0.85)
EXPERTS = Comparison(experts.MODEL, _SHORTER)
