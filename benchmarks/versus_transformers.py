"""The whole prefill and decode path against `transformers`, and what an idle fleet costs."""

import functools
import multiprocessing
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import Any

from benchmarks import fleet
from benchmarks.figure import Figure, best_for_the_peer
from benchmarks.rounds import MANY_STREAMS, ONE_STREAM, Work, alternate, warm_up_and_pause
from benchmarks.server import MODEL, Server

_TARGETS = {ONE_STREAM: 1.5, MANY_STREAMS: 2.0}
_IDLE_SECONDS = 8
_DTYPES = "bfloat16", "float32"
"""Which is faster for `transformers` depends on the CPU and on the batch."""


def run(rounds: int) -> list[Figure]:
    ours, theirs = defaultdict(list), defaultdict(list)
    other_process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with fleet.up("pair", prefill=1, decode=1) as pair, other_process:
        warm_up_and_pause(pair)
        warm_up = Work("Warm-up", 32, 4, requests=2, streams=2)
        for dtype in _DTYPES:
            other_process.submit(_generate, warm_up, dtype, 0).result()
        for number, contender in alternate([pair, other_process], rounds):
            if contender is pair:
                with pair.resumed():
                    for work in _TARGETS:
                        ours[work].append(work.rate(pair, number))
            else:
                for work, dtype in product(_TARGETS, _DTYPES):
                    rate = other_process.submit(_generate, work, dtype, number).result()
                    theirs[work, dtype].append(rate)
        with pair.resumed():
            idle = _idle_percent(pair)

    def figure(work: Work, dtype: str) -> Figure:
        peer, rates = f"transformers, {dtype}", theirs[work, dtype]
        return Figure(work.title, "tokens/s", ours[work], peer, rates, at_least=_TARGETS[work])

    return [
        *(best_for_the_peer([figure(work, dtype) for dtype in _DTYPES]) for work in _TARGETS),
        Figure("An idle fleet, operator included", "% of one core", [idle], at_most=10),
    ]


def _idle_percent(server: Server) -> float:
    time.sleep(1)
    before = server.cpu_seconds()
    time.sleep(_IDLE_SECONDS)
    return 100 * (server.cpu_seconds() - before) / _IDLE_SECONDS


def _generate(work: Work, dtype: str, seed: int) -> float:
    """Tokens a second in the best case for `transformers`: one batch, with no padding or HTTP."""
    import torch

    model = _model(dtype)
    prompts = torch.tensor([body["prompt"] for body in work.bodies(seed)])
    start = time.monotonic()
    with torch.inference_mode():
        tokens = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=work.output_tokens,
            max_new_tokens=work.output_tokens,
        )
    return float(tokens.numel() - prompts.numel()) / (time.monotonic() - start)


@functools.cache
def _model(dtype: str) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(MODEL, dtype=dtype, local_files_only=True)
