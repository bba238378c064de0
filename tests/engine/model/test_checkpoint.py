"""A fingerprint stands for exactly the weights that a rank loads."""

import hashlib
import os

import pytest
import torch
from safetensors.torch import save_file

from pd_engine.checkpoint.tensors import Checkpoint
from pd_engine.protocol.errors import FatalError

VALUES = 100_000


def save(path, changed=None):
    weight = torch.zeros(VALUES)
    if changed is not None:
        weight[changed] = 1
    save_file({"first": torch.ones(3), "weight": weight}, path)
    return path


def fingerprint(path, from_hub=False):
    return Checkpoint([path]).fingerprint({}, "float32", from_hub)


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
    checkpoint.fingerprint({}, "float32", from_hub=False)
    save(path, 777)
    with pytest.raises(FatalError, match=r"ModelLoadFailed: .* changed while it was being loaded"):
        checkpoint.read("weight", (VALUES,), (slice(None),), torch.empty(VALUES))
