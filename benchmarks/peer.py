"""Runs vLLM, as one server or as a prefill and decode pair over NIXL, on loopback only."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.util import find_library

from benchmarks.peer_install import HOME, VENV, install
from benchmarks.server import CONTEXT_TOKENS, KV_TOKENS, MODEL, BenchmarkError, Server, free_port

KV_BYTES_PER_TOKEN = 30 * 3 * 2 * 64 * 2
"""Layers × KV heads × (keys, values) × head size × bytes, for `MODEL` in bfloat16."""
SIDE_CHANNEL_PORTS = 5600, 5601
"""Not free ones: the port is in the key of vLLM's compile cache, which a new one would miss."""


@contextmanager
def single() -> Iterator[Server]:
    install()
    with Server("vllm") as server:
        _launch_engine(server, server.port, SIDE_CHANNEL_PORTS[0], sorted(os.sched_getaffinity(0)))
        server.wait_for_first_answer()
        yield server


@contextmanager
def pair() -> Iterator[Server]:
    """Each worker gets half of the cores, since vLLM binds its threads to them."""
    install()
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    handoff = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    with Server("vllm-pair") as server:
        prefill, decode = free_port(), free_port()
        options = "--kv-transfer-config", json.dumps(handoff)
        _launch_engine(server, prefill, SIDE_CHANNEL_PORTS[0], cores[:half], *options)
        _launch_engine(server, decode, SIDE_CHANNEL_PORTS[1], cores[half:], *options)
        for port in prefill, decode:
            server.wait_for(f"http://127.0.0.1:{port}/health")
        server.launch(
            [
                VENV / "bin" / "vllm-router",
                "--vllm-pd-disaggregation",
                *("--prefill", f"http://127.0.0.1:{prefill}"),
                *("--decode", f"http://127.0.0.1:{decode}"),
                *("--host", "127.0.0.1", "--port", server.port),
                *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
                *("--policy", "round_robin", "--log-level", "warning"),
            ]
        )
        server.wait_for_first_answer()
        yield server


def _launch_engine(
    server: Server, port: int, side_port: int, cores: list[int], *options: str
) -> None:
    tcmalloc = find_library("tcmalloc_minimal")
    if tcmalloc is None:
        raise BenchmarkError(
            "vLLM is slow without tcmalloc; on Debian, install libtcmalloc-minimal4"
        )
    server.launch(
        [
            *(VENV / "bin" / "vllm", "serve", MODEL),
            *("--host", "127.0.0.1", "--port", port),
            *("--dtype", "bfloat16", "--max-model-len", CONTEXT_TOKENS),
            *("--kv-cache-memory-bytes", KV_TOKENS * KV_BYTES_PER_TOKEN),
            *("--no-enable-prefix-caching", "--disable-uvicorn-access-log"),
            *options,
        ],
        {
            "LD_PRELOAD": f"{tcmalloc}:{VENV / 'lib' / 'libiomp5.so'}",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
            "VLLM_CACHE_ROOT": str(HOME / "vllm-cache"),
            # Without this, vLLM finds its own address by aiming a socket at a public one.
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_port),
            "UCX_NET_DEVICES": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
        },
    )
