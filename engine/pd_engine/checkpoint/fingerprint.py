"""Identifies a model's files, so that only workers with the same weights exchange KV.

The ranks of a worker that see the very same files divide the hashing among them. Ranks that see
another copy hash that copy, so a copy that differs gives them another fingerprint.
"""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pd_engine.checkpoint.tensors import Checkpoint, Entry

_HASHING_THREADS, _PIECE_BYTES, _SAMPLE_BYTES = 8, 2**18, 2**12
_HUB_BLOB = re.compile(r"(.*/)?blobs/(?P<sha256>[0-9a-f]{64})")

Exchange = Callable[[str], list[str]]
"""Takes this rank's value, and returns those of all of the worker's ranks, in rank order."""


class _Job(NamedTuple):
    size: int
    path: Path
    hash: Callable[[], str]


def fingerprint(
    checkpoint: Checkpoint,
    assets: Mapping[str, bytes],
    variant: str,
    from_hub: bool,
    rank: int = 0,
    exchange: Exchange = lambda value: [value],
) -> str:
    """Covers every byte. The Hub's cache knows each file's hash, so those are only sampled.

    `variant` is what the spec decides about the model's values, such as the dtype.
    """
    samples = _run(checkpoint, dict(_tensor_jobs(checkpoint, _SAMPLE_BYTES)))
    views = exchange(_digest((_identities(checkpoint), sorted(samples.items()))))
    sharers = [each for each, view in enumerate(views) if view == views[rank]]

    jobs = dict(_file_jobs(checkpoint) if from_hub else _tensor_jobs(checkpoint, None))
    largest_first = sorted(jobs, key=lambda name: -jobs[name].size)
    own = largest_first[sharers.index(rank) :: len(sharers)]
    hashes = exchange(json.dumps(_run(checkpoint, {name: jobs[name] for name in own})))

    parts = {name: hashlib.sha256(content).hexdigest() for name, content in assets.items()}
    parts |= samples if from_hub else {}
    for sharer in sharers:
        parts |= json.loads(hashes[sharer])
    return _digest((variant, sorted(parts.items())))[:16]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _identities(checkpoint: Checkpoint) -> list[tuple[object, ...]]:
    """They agree across the pods that mount one volume. A copy keeps neither inode nor `ctime`."""
    identities: list[tuple[object, ...]] = []
    for path in checkpoint.files:
        with checkpoint.unchanged(path):
            s = path.stat()
        identities.append((path.name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))
    return identities


def _run(checkpoint: Checkpoint, jobs: Mapping[str, _Job]) -> dict[str, str]:
    def run(job: _Job) -> str:
        with checkpoint.unchanged(job.path):
            return job.hash()

    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        return dict(zip(jobs, threads.map(run, jobs.values()), strict=True))


def _file_jobs(checkpoint: Checkpoint) -> Iterator[tuple[str, _Job]]:
    for path in checkpoint.files:
        with checkpoint.unchanged(path):
            size = path.stat().st_size
        yield path.name, _Job(size, path, functools.partial(_file_hash, path))


def _tensor_jobs(checkpoint: Checkpoint, most_bytes: int | None) -> Iterator[tuple[str, _Job]]:
    """By tensor, so that the split into files does not matter."""
    for name, entry in checkpoint.entries.items():
        size = min(entry.size, most_bytes or entry.size)
        yield name, _Job(size, entry.path, functools.partial(_tensor_hash, entry, size))


def _file_hash(path: Path) -> str:
    """A cache that has symbolic links names the file behind each by its hash."""
    if path.is_symlink() and (blob := _HUB_BLOB.fullmatch(str(path.readlink()))):
        return blob["sha256"]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _tensor_hash(entry: Entry, size: int) -> str:
    """Plain reads keep memory flat."""
    digest = hashlib.sha256(f"{entry.dtype} {entry.shape}".encode())
    with entry.path.open("rb") as file:
        file.seek(entry.start)
        for offset in range(0, size, _PIECE_BYTES):
            digest.update(file.read(min(_PIECE_BYTES, size - offset)))
    return digest.hexdigest()
