"""A fingerprint stands for exactly the weights that a rank loads."""

import hashlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import save_file

from pd_engine.checkpoint.fingerprint import fingerprint as fingerprint_of
from pd_engine.checkpoint.tensors import Checkpoint
from pd_engine.protocol.errors import FatalError

VALUES = 100_000
ASSETS = {"config.json": b"{}"}


def save(path, changed=None):
    weight = torch.zeros(VALUES)
    if changed is not None:
        weight[changed] = 1
    save_file({"first": torch.ones(3), "weight": weight}, path)
    return path


def fingerprint(path, from_hub=False):
    return fingerprint_of(Checkpoint([path]), ASSETS, "float32", from_hub)


def fingerprints_of_ranks(paths, from_hub=False):
    """Each rank is a thread, and sees the file at its own path."""
    values, barrier = [""] * len(paths), threading.Barrier(len(paths), timeout=60)

    def as_rank(rank):
        def exchange(value):
            values[rank] = value
            barrier.wait()
            every = list(values)
            barrier.wait()
            return every

        return fingerprint_of(
            Checkpoint([paths[rank]]), ASSETS, "float32", from_hub, rank, exchange
        )

    with ThreadPoolExecutor(len(paths)) as ranks:
        return list(ranks.map(as_rank, range(len(paths))))


@pytest.mark.parametrize(
    ("from_hub", "released"), [(False, "09786da4ac48cbf4"), (True, "f65f6690e04088e8")]
)
def test_any_number_of_ranks_find_the_fingerprint_of_release_0_1_0(tmp_path, from_hub, released):
    path = save(tmp_path / "model.safetensors")
    for ranks in 1, 2, 3:
        assert fingerprints_of_ranks([path] * ranks, from_hub) == [released] * ranks


@pytest.mark.parametrize("from_hub", [False, True])
def test_the_ranks_of_a_worker_read_the_weights_once_between_them(tmp_path, from_hub):
    path = tmp_path / "model.safetensors"
    save_file({f"weight{number}": torch.zeros(2**19) for number in range(8)}, path)
    before = psutil.Process().io_counters().read_chars
    fingerprints_of_ranks([path] * 4, from_hub)
    read = psutil.Process().io_counters().read_chars - before
    assert 1 <= read / path.stat().st_size < 1.2


def test_ranks_that_see_another_copy_hash_all_of_it(tmp_path):
    ours, theirs = tmp_path / "model.safetensors", tmp_path / "other" / "model.safetensors"
    theirs.parent.mkdir()
    shutil.copy(save(ours), theirs)
    assert fingerprints_of_ranks([ours, ours, theirs, theirs]) == [fingerprint(ours)] * 4

    shutil.copystat(ours, save(theirs, VALUES - 1))  # the same size and time, and one value apart
    found = fingerprints_of_ranks([ours, ours, theirs, theirs])
    assert found == [fingerprint(ours)] * 2 + [fingerprint(theirs)] * 2
    assert found[0] != found[2]


def test_one_changed_value_anywhere_changes_the_fingerprint(tmp_path):
    places = [None, 0, 777, 2**16 - 1, 2**16, VALUES - 1]
    seen = {fingerprint(save(tmp_path / "model.safetensors", place)) for place in places}
    assert len(seen) == len(places)


def test_a_file_in_the_hubs_cache_is_known_by_its_name_and_a_sample(tmp_path):
    (tmp_path / "blobs").mkdir()

    def cached(commit, changed):
        draft = save(tmp_path / "draft", changed)
        blob = draft.rename(tmp_path / "blobs" / hashlib.sha256(draft.read_bytes()).hexdigest())
        link = tmp_path / "snapshots" / commit / "model.safetensors"
        link.parent.mkdir(parents=True)
        link.symlink_to(f"../../blobs/{blob.name}")
        return link

    first, same, other = cached("a", None), cached("b", None), cached("c", VALUES - 1)
    before = fingerprint(first, from_hub=True)
    assert before == fingerprint(same, from_hub=True) != fingerprint(other, from_hub=True)

    unlinked = save(tmp_path / "model.safetensors")
    assert fingerprint(unlinked, from_hub=True) == before
    assert fingerprint(unlinked) == fingerprint(first)

    save(first.resolve(), VALUES - 1)
    assert fingerprint(first, from_hub=True) == before, "all of it was read"
    save(first.resolve(), 0)
    assert fingerprint(first, from_hub=True) != before


def test_a_file_that_changes_after_its_fingerprint_fails_the_load(tmp_path):
    path = save(tmp_path / "model.safetensors")
    os.utime(path, (0, 0))  # or both writes might fall within one tick of the clock
    checkpoint = Checkpoint([path])
    fingerprint_of(checkpoint, ASSETS, "float32", from_hub=False)
    save(path, 777)
    with pytest.raises(FatalError, match=r"ModelLoadFailed: .* changed while it was being loaded"):
        checkpoint.read("weight", (VALUES,), (slice(None),), torch.empty(VALUES))
