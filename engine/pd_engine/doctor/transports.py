"""Each KV transport between two processes: right bytes, the path that they took, and its speed.

Then RDMA and GPUDirect. No byte leaves this machine, so the network between nodes is not checked.
"""

import os
import secrets
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from pd_engine.doctor.check import Check, CheckError, Context, Outcome, failed, guarded, ok, warning
from pd_engine.doctor.transport_peer import GEOMETRY, PeerConfig, PeerProcess
from pd_engine.protocol.topology import Source
from pd_engine.settings import PREFIX, WorkerSettings, from_environment
from pd_engine.transport import rdma, ucx

CPU_BLOCKS, GPU_BLOCKS = 32, 512
"""64 MiB, and the 1 GiB that a prompt of 8,192 tokens takes."""
_ROUNDS, _ROUNDS_SECONDS = 4, 3
"""The first round also connects, so the fastest counts. A slow path gets only two rounds."""
_CALL_SECONDS = 120
_RELEASE_SECONDS = 5
_LOG_TAIL_CHARACTERS = 1500


class _Trial(NamedTuple):
    name: str
    transport: Literal["Nixl", "Tcp"]
    require_rdma: bool = False


def checks(context: Context, root: Path = Path("/")) -> Iterator[Check]:
    for trial in (_Trial("Nixl", "Nixl"), _Trial("Tcp", "Tcp")):
        yield from guarded(trial.name, partial(_read, trial, context))
    yield from guarded("RDMA", partial(_rdma, context, root))


def _rdma(context: Context, root: Path) -> Iterator[Check]:
    variable = f"{PREFIX}REQUIRE_RDMA"
    given = {f"{PREFIX}{name}": "decode" for name in ("ROLE", "NAME", "INCARNATION", "MODEL")}
    settings = from_environment(WorkerSettings, given | {variable: os.environ.get(variable, "")})
    judge = failed if settings.require_rdma else warning

    lacks = [("RDMA", lack) for lack in rdma.missing(root, os.environ)]
    if not rdma.has_device(root):  # The other lacks follow from this one, or do not matter yet.
        lack = lacks[0][1]
        yield judge("RDMA", f"{lack.cause}, so KV crosses between nodes by TCP", lack.remedy)
        return
    if context.cuda:
        lacks += [("GPUDirect", lack) for lack in rdma.missing_for_gpudirect(root, os.environ, 0)]
    for name, lack in lacks:
        yield judge(name, *lack)
    if not lacks:
        for check in _read(_Trial("GPUDirect" if context.cuda else "RDMA", "Nixl", True), context):
            optional = check.remedy and not settings.require_rdma
            yield msgspec.structs.replace(check, outcome=Outcome.WARNING) if optional else check


def _read(trial: _Trial, context: Context) -> Iterator[Check]:
    source_config, reader_config = _configs(trial, context)
    seconds = min(_CALL_SECONDS, context.seconds_left() / 2)
    with (
        PeerProcess(source_config, seconds) as exporter,
        PeerProcess(reader_config, seconds) as reader,
    ):
        try:
            source = exporter.call("export")
            size = source.blocks * GEOMETRY.block_bytes
            speed = size / _fastest_read(reader, source) / 1e9
            yield _judge(trial, context, reader.output, size, speed)
            if source_config.gpu is not None and trial.name == "Nixl":
                yield _release(exporter, reader, source, source_config.gpu)
        except CheckError as error:
            logs = (peer.output[-_LOG_TAIL_CHARACTERS:] for peer in (exporter, reader))
            check = failed(trial.name, str(error), error.remedy)
            yield msgspec.structs.replace(check, detail="\n".join(logs).strip())


def _configs(trial: _Trial, context: Context) -> Iterator[PeerConfig]:
    """The source's and the reader's. They use two GPUs where there are two, as workers would."""
    gpus: tuple[int | None, int | None] = None, None
    if context.cuda:
        import torch

        gpus = 0, int(torch.cuda.device_count() > 1)
    environment = {"UCX_PROTO_INFO": "y"}
    if trial.require_rdma:  # Otherwise two processes of one node would take a shorter path.
        environment["UCX_TLS"] = "^tcp,sm,cuda_ipc"
    secret = secrets.token_hex()
    for name, gpu in zip(("source", "reader"), gpus, strict=True):
        settings = WorkerSettings(
            role="decode",
            name=name,
            incarnation=name,
            model="none",
            secret=secret,
            transport=trial.transport,
            require_rdma=trial.require_rdma,
            transfer_seconds=_CALL_SECONDS,
        )
        blocks = GPU_BLOCKS if context.cuda else CPU_BLOCKS
        log = context.folder / f"transports-{trial.name}-{name}.log"
        yield PeerConfig(settings, gpu, blocks, environment, log)


def _fastest_read(reader: PeerProcess, source: Source) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < _ROUNDS and sum(times) < _ROUNDS_SECONDS):
        seconds, wrong = reader.call("read_all", source)
        if wrong:
            found = f"{wrong} of {source.blocks} blocks arrived with wrong bytes"
            remedy = "do not use this transport here; on a GPU, check the node's IOMMU and PCIe ACS"
            raise CheckError(found, remedy)
        times.append(seconds)
    return min(times)


def _judge(trial: _Trial, context: Context, output: str, size: int, speed: float) -> Check:
    def verdict(path: object, remedy: str = "") -> Check:
        found = f"{size >> 20} MiB arrived intact at {speed:.2f} GB/s, by {path}"
        if remedy:
            return warning(trial.name, found, remedy, gigabytesPerSecond=speed)
        return ok(trial.name, found, gigabytesPerSecond=speed)

    if trial.transport == "Tcp":
        return verdict("TCP through host memory" if context.cuda else "TCP")
    path = ucx.read_path(output, context.cuda)
    if path is None:
        return verdict(
            "a path that UCX did not name", "run with UCX_LOG_LEVEL=info to see its lanes"
        )
    if not path.is_emulated:
        return verdict(path)
    if context.cuda:
        needs = "cuda_ipc in UCX_TLS, and peer access between the GPUs (see nvidia-smi topo -p2p r)"
        return verdict(path, f"a direct read within a node needs {needs}")
    needs = (
        "cma in UCX_TLS, and permission to read another process's memory (kernel.yama.ptrace_scope)"
    )
    return verdict(path, f"a direct read within a node needs {needs}")


def _release(exporter: PeerProcess, reader: PeerProcess, source: Source, gpu: int) -> Check:
    """A dead worker's GPU memory must come back although its reader lives on."""
    name, size = "Nixl, a dead source's memory", source.blocks * GEOMETRY.block_bytes
    before = reader.call("free_gpu_bytes", gpu)
    exporter.kill()
    reader.call("forget", source)
    deadline = time.monotonic() + _RELEASE_SECONDS
    while (freed := reader.call("free_gpu_bytes", gpu) - before) < size:
        if time.monotonic() > deadline:
            found = (
                f"only {freed >> 20} MiB came back from a dead source with {size >> 20} MiB of KV"
            )
            remedy = "leave UCX_CUDA_IPC_CACHE unset, or a replacement worker may find its GPU full"
            return warning(name, found, remedy)
        time.sleep(0.1)
    return ok(name, f"{freed >> 20} MiB came back once the reader had forgotten it")
