"""A running stream, beside 10,000 requests at one moment and then the costliest that each limit allows.

The model is tiny, with a real tokenizer, so that the gaps are the server's and not the model's.
"""

import http.client
import json
import re
import resource
import shutil
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import costly_requests, fleet
from benchmarks.figure import Figure
from benchmarks.server import MODEL, OUTPUT, BenchmarkError
from pd_admin.fleet import FLEET_PATH, FleetView

_BURST = 10_000
_TRIAL_TOKENS = 4096
_STREAM_TOKENS = 100_000
"""The stream must outlast any trial, so the model's context is longer than the trials use."""


def run(rounds: int) -> list[Figure]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    folder = _tiny_model()
    [space] = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(" ").ids
    model = {"name": str(folder), "dtype": "float32", "maxContextTokens": _STREAM_TOKENS + 1}
    sections: dict[str, Any] = {"model": model, "kvCache": {"prefixCaching": True}}
    pool, threads = {"kvCacheTokens": 1 << 19}, {"OMP_NUM_THREADS": "1"}
    bursts, costliest, memory = [], [], []
    with fleet.up("intake", 1, 1, pool=pool, environment=threads, **sections) as pair:
        view = FleetView.model_validate_json(pair.wait_for(pair.admin_url + FLEET_PATH))
        for number in range(rounds):
            bursts.append(max(_burst(pair.port, connected) for connected in (True, False)))
            trials = costly_requests.bodies(_TRIAL_TOKENS, space)
            costliest.append(max(_costly(pair.port, *trial) for trial in trials))
            costliest.append(_slowest_schemas(pair.port, number))
            memory.append(_peak_bytes(psutil.Process(view.pid)) / 2**20)
        ended = pair.log.read_text().count(" was lost")
    return [
        Figure(f"Longest gap beside {_BURST:,} requests", "s", [max(bursts)], at_most=0.5),
        Figure("Longest gap beside the costliest requests", "s", [max(costliest)], at_most=0.5),
        Figure("Sessions that ended", "sessions", [ended], at_most=0),
        Figure("The coordinator's peak memory", "MiB", [max(memory)], at_most=1024),
    ]


def _burst(port: int, connected: bool) -> float:
    """The clients either have their connections already, or each opens one and sends at once."""
    body = json.dumps({"prompt": "Once upon a time", "max_tokens": 4}).encode()
    request = b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    with _beside_stream(port) as gaps, ExitStack() as stack:
        clients = []
        for _ in range(_BURST):
            clients.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), 120)))
            if not connected:
                clients[-1].sendall(request)
        for client in clients if connected else ():
            client.sendall(request)
        sent = time.monotonic()
        statuses = Counter(client.recv(4096)[9:12].decode() for client in clients)
        seconds = time.monotonic() - sent
        stack.close()
        time.sleep(0.5)  # Ten thousand connections that close together are work too.
    if not statuses.keys() <= {"200", "429"}:
        raise BenchmarkError(f"the burst was answered with {dict(statuses)}")
    print(
        f"burst: {dict(statuses)} in {seconds:.1f} s, longest gap {max(gaps):.3f} s",
        file=sys.stderr,
    )
    return max(gaps)


def _costly(port: int, name: str, path: str, body: costly_requests.Body) -> float:
    data = json.dumps(body, separators=(",", ":")).encode()
    client, began = http.client.HTTPConnection("127.0.0.1", port, timeout=600), time.monotonic()
    with _beside_stream(port) as gaps:
        client.request("POST", path, data)
        reply, end = client.getresponse(), b""
        while part := reply.read(1 << 16):
            end = (end + part)[-400:]
        client.close()
    if reply.status != 200 or b'{"error"' in end:
        raise BenchmarkError(f"{name} was answered with {reply.status}: {end!r}")
    seconds = time.monotonic() - began
    print(f"{name}: {seconds:.1f} s, longest gap {max(gaps):.3f} s", file=sys.stderr)
    return max(gaps)


def _slowest_schemas(port: int, mark: int) -> float:
    """The largest schema that the limit on CPU time allows depends on the machine, so they grow."""
    gaps, ranges = [], 200
    while True:
        try:
            body = costly_requests.slow_schema(ranges, mark)
            gaps.append(_costly(port, f"{ranges} number ranges", costly_requests.CHAT, body))
        except BenchmarkError as error:
            if not gaps or "answered with 400" not in str(error):
                raise
            print(error, file=sys.stderr)
            return max(gaps)
        ranges += ranges // 4


@contextmanager
def _beside_stream(port: int) -> Iterator[list[float]]:
    """Yields the gaps between the tokens of a stream that runs from before the block until after it."""
    body = {"prompt": "a", "max_tokens": _STREAM_TOKENS, "ignore_eos": True, "stream": True}
    client = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    client.request("POST", "/v1/completions", json.dumps(body))
    reply, gaps, over = client.getresponse(), list[float](), threading.Event()
    endings: list[bytes] = []

    def read() -> None:
        last = time.monotonic()
        while not over.is_set():
            part = reply.read1()
            gaps.append(time.monotonic() - last)
            last += gaps[-1]
            if not part or b"[DONE]" in part or b'{"error"' in part:
                endings.append(part)
                return

    for _ in range(8):  # The handoff comes after the first token.
        reply.read1()
    with closing(client), ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read)
        try:
            yield gaps
        finally:
            over.set()
        reading.result()
    if endings:
        raise BenchmarkError(f"the stream ended too soon: {endings[0][-400:]!r}")


def _peak_bytes(coordinator: psutil.Process) -> int:
    """The sum of the highest resident sizes that it and its tokenizer's process have had."""
    total = 0
    for process in (coordinator, *coordinator.children()):
        with suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status)))
    return total


def _tiny_model() -> Path:
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = (OUTPUT / "intake-model").resolve()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(MODEL, **sizes, **heads)
    config.max_position_embeddings = _STREAM_TOKENS + 1
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MODEL, name), folder / name)
    return folder
