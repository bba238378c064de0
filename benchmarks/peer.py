"""Runs vLLM, as one server or as a prefill and decode pair over NIXL, on loopback only."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes.util import find_library
from enum import StrEnum
from pathlib import Path

import psutil

from benchmarks.peer_install import HOME, VENV, install
from benchmarks.server import (
    CONTEXT_TOKENS,
    KV_TOKENS,
    MODEL,
    BenchmarkError,
    Server,
    bind,
    free_port,
    halves_of_the_cores,
)

KV_VALUES_PER_TOKEN = 30 * 3 * 2 * 64
"""Layers × KV heads × (keys, values) × head size, for `MODEL`."""
SIDE_CHANNEL_PORTS = 5600, 5601
"""These are fixed because the port is part of the key of vLLM's compile cache."""


class Executor(StrEnum):
    """Where vLLM runs the model. The comparisons try both, and report the faster."""

    MP = "mp"
    """In a process of its own, which is the default on a CPU. It and the scheduler poll each other."""
    UNI = "uni"
    """In the scheduler's process, so that no process spins on a core that the model could use."""


@contextmanager
def single(executor: Executor) -> Iterator[Server]:
    install()
    with Server(f"vllm-{executor}") as server:
        cores = sorted(os.sched_getaffinity(0))
        _launch_engine(server, server.port, SIDE_CHANNEL_PORTS[0], cores, executor, [])
        server.wait_for_first_answer()
        yield server


@contextmanager
def pair(executor: Executor, *, pinned: bool, compiled: bool = True) -> Iterator[Server]:
    """If `pinned`, each worker has its own half of the cores. Otherwise both use all of them."""
    install()
    cores = halves_of_the_cores() if pinned else [sorted(os.sched_getaffinity(0))] * 2
    handoff = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    options = ["--kv-transfer-config", json.dumps(handoff)]
    options += [] if compiled else ["--enforce-eager"]
    name = f"vllm-pair-{executor}-{'pinned' if pinned else 'shared'}{'' if compiled else '-eager'}"
    with Server(name) as server:
        prefill, decode = ports = free_port(), free_port()
        pids = [
            _launch_engine(server, port, side_port, own_cores, executor, options)
            for port, side_port, own_cores in zip(ports, SIDE_CHANNEL_PORTS, cores, strict=True)
        ]
        for port, pid, own_cores in zip(ports, pids, cores, strict=True):
            server.wait_for(f"http://127.0.0.1:{port}/health")
            # On a CPU, NixlConnector moves the thread that runs the model to the machine's last
            # core, in both workers. This undoes that. The HTTP server may use any core, as ours may.
            bind(psutil.Process(pid).children(recursive=True), own_cores)
        lower_spinning_threads(server.processes())
        launch_router(server, prefill, decode)
        yield server


def lower_spinning_threads(idle: Iterable[psutil.Process]) -> None:
    """NIXL's progress thread never sleeps in vLLM, and would take half of a worker's core."""
    processes = list(idle)

    def seconds() -> dict[int, float]:
        others = (each for p in processes for each in p.threads() if each.id != p.pid)
        return {thread.id: thread.user_time + thread.system_time for thread in others}

    before = seconds()
    time.sleep(2)
    for thread, after in seconds().items():
        if after - before.get(thread, after) > 0.3:
            os.setpriority(os.PRIO_PROCESS, thread, 19)


def launch_router(server: Server, prefill: int, decode: int) -> None:
    """In front of the vLLMs on those ports."""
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


def libraries() -> dict[str, str]:
    tcmalloc = find_library("tcmalloc_minimal")
    if tcmalloc is None:
        raise BenchmarkError(
            "vLLM is slow without tcmalloc; on Debian, install libtcmalloc-minimal4"
        )
    return {"LD_PRELOAD": f"{tcmalloc}:{VENV / 'lib' / 'libiomp5.so'}"}


def fastest_dtype() -> tuple[str, int]:
    """Its name and size. Without bfloat16 instructions, vLLM is several times faster in float32."""
    native = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return ("bfloat16", 2) if native else ("float32", 4)


def _launch_engine(
    server: Server,
    port: int,
    side_port: int,
    cores: Sequence[int],
    executor: Executor,
    options: Sequence[str],
) -> int:
    dtype, value_bytes = fastest_dtype()
    threads = {
        Executor.MP: {"VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores))},
        # With this executor vLLM leaves OpenMP to us. Idle threads spin for 1 ms instead of 200.
        Executor.UNI: {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "OMP_NUM_THREADS": str(len(cores)),
            "KMP_BLOCKTIME": "1",
        },
    }
    return server.launch(
        [
            *(VENV / "bin" / "vllm", "serve", MODEL),
            *("--host", "127.0.0.1", "--port", port),
            *("--dtype", dtype, "--max-model-len", CONTEXT_TOKENS),
            *("--kv-cache-memory-bytes", KV_TOKENS * KV_VALUES_PER_TOKEN * value_bytes),
            *("--no-enable-prefix-caching", "--disable-uvicorn-access-log"),
            *options,
        ],
        {
            **threads[executor],
            **libraries(),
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
