"""Runs llama.cpp: as a server on loopback, and to measure what its rounding costs."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.llama_cpp_install import PROGRAMS, converted
from benchmarks.server import KV_TOKENS, BenchmarkError, Server

ATTENTIONS = "on", "off"
"""Its flash attention is the faster for some work, and the slower for other work."""
STREAMS = 16


@contextmanager
def serving(model: str, kind: str, flash_attention: str) -> Iterator[Server]:
    file = converted(model, kind)
    with Server(f"llama.cpp-{kind}-fa-{flash_attention}", model) as server:
        server.launch(
            [
                *(PROGRAMS / "llama-server", "--model", file, "--alias", model),
                *("--host", "127.0.0.1", "--port", server.port, "--no-webui", "--offline"),
                *("--threads", len(os.sched_getaffinity(0)), "--flash-attn", flash_attention),
                *("--parallel", STREAMS, "--ctx-size", KV_TOKENS),
                *("--cache-ram", 0, "--no-cache-prompt"),
            ]
        )
        server.wait_for_first_answer()
        yield server


def divergences(model: str, kinds: list[str], text: str, tokens: int, chunks: int) -> list[float]:
    """Each kind's mean KL divergence from its own float32, over the second half of each chunk."""
    with TemporaryDirectory() as folder:
        (passage := Path(folder, "text")).write_text(text)

        def run(kind: str, *options: object) -> str:
            command = [
                *(PROGRAMS / "llama-perplexity", "--model", converted(model, kind)),
                *("--file", passage, "--no-escape", "--ctx-size", tokens, "--chunks", chunks),
                *("--kl-divergence-base", Path(folder, "logits"), *options),
                *("--threads", len(os.sched_getaffinity(0))),
            ]
            done = subprocess.run(
                list(map(str, command)), capture_output=True, text=True, check=False
            )
            if done.returncode:
                raise BenchmarkError(f"llama-perplexity failed: {done.stderr[-500:]}")
            return done.stdout

        run("F32", "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
        reports = [run(kind, "--kl-divergence", "--flash-attn", "off") for kind in kinds]
    return [float(re.findall(r"Mean +KLD: +(\S+)", report)[0]) for report in reports]
