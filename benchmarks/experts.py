"""Granite 3.1 1B-A400M, a mixture of experts: decoding against memory's speed and `transformers`."""

import functools
import json
import multiprocessing
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks import fleet
from benchmarks.figure import Figure, best_for_the_peer
from benchmarks.memory import memory_bandwidth
from benchmarks.rounds import Work, alternate
from benchmarks.server import CONTEXT_TOKENS

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_ONE_STREAM = Work("One stream", 16, 64, requests=1, streams=1)
_MANY_STREAMS = Work("16 streams", 16, 24, requests=16, streams=16)
_PEER_DTYPES = "bfloat16", "float32"
"""Torch is faster in float32 on a CPU that has no instructions for bfloat16."""
_PEER_TOKENS = 6


def run(rounds: int) -> list[Figure]:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    active = _active_bytes(json.loads((folder / "config.json").read_text()))
    model = {"name": MODEL, "dtype": "bfloat16", "maxContextTokens": CONTEXT_TOKENS}
    ours, theirs, limits = defaultdict(list), defaultdict(list), []
    other_process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with fleet.up("experts", prefill=0, decode=1, model=model) as worker, other_process:
        worker.pause()
        for number, contender in alternate([worker, other_process], rounds):
            if contender is worker:
                limits.append(other_process.submit(memory_bandwidth).result() / active)
                with worker.resumed():
                    for work in _ONE_STREAM, _MANY_STREAMS:
                        ours[work].append(work.decode_rate(worker, number))
            else:
                for dtype in _PEER_DTYPES:
                    theirs[dtype].append(other_process.submit(_peer_rate, dtype, number).result())
    one, many = ours[_ONE_STREAM], ours[_MANY_STREAMS]
    memory = f"{active / 1e6:.0f} MB at memory's speed"
    peers = [
        Figure("Decoding 16 streams", "tokens/s", many, f"transformers, {dtype}", rates, at_least=2)
        for dtype, rates in theirs.items()
    ]
    return [
        Figure("Decoding one stream", "tokens/s", one, memory, limits, at_least=0.7),
        best_for_the_peer(peers),
    ]


def _active_bytes(config: dict[str, int]) -> int:
    """Of the matrices that one token is multiplied by, in bfloat16."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    attention = 2 * (heads + config["num_key_value_heads"]) * (hidden // heads)
    experts = config["num_experts_per_tok"] * 3 * config["intermediate_size"]
    layer = attention + config["num_local_experts"] + experts
    return 2 * hidden * (config["num_hidden_layers"] * layer + config["vocab_size"])


def _peer_rate(dtype: str, seed: int) -> float:
    """The best case for `transformers`: its fastest decode step, with no padding and no HTTP."""
    import torch

    prompts = torch.tensor([body["prompt"] for body in _MANY_STREAMS.bodies(seed)])
    times = []

    def note_time(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        times.append(time.monotonic())
        return logits

    with torch.inference_mode():
        _peer(dtype).generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=_PEER_TOKENS,
            max_new_tokens=_PEER_TOKENS,
            logits_processor=[note_time],
        )
    return len(prompts) / min(later - earlier for earlier, later in pairwise(times))


@functools.cache
def _peer(dtype: str) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(MODEL, dtype=dtype, local_files_only=True)
