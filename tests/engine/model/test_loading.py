"""A model's folder: its fingerprint, the memory it is given, and every way in which it can be wrong."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pd_engine.checkpoint.files import locate
from pd_engine.models.config import parse_config, partition_of, weight_bytes
from pd_engine.protocol.commands import Allocate
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.topology import Shape
from pd_engine.rank import budget
from tests.support import checkpoints
from tests.support.ranks import start

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(checkpoints.tiny_llama(), tmp_path / "model")


def fingerprint(model, **fields):
    return start(model, **fields).report().model.fingerprint


def edit_tensors(folder, changes):
    tensors = load_file(checkpoints.tiny_llama() / "model.safetensors") | changes
    save_file({n: t for n, t in tensors.items() if t is not None}, folder / "model.safetensors")


def write_index(folder, name):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {DOWN: name}}))


def test_the_fingerprint_ignores_the_place_and_the_split_into_files(folder):
    models = [folder, checkpoints.tiny_llama(), checkpoints.tiny_llama_in_several_files()]
    assert len({fingerprint(model) for model in models}) == 1


def test_the_fingerprint_follows_each_tensor_the_dtype_and_the_tokenizer(folder):
    seen = [fingerprint(folder), fingerprint(folder, dtype="bfloat16")]
    edit_tensors(folder, {DOWN: torch.ones(96, 160)})
    seen.append(fingerprint(folder))
    with (folder / "tokenizer.json").open("a") as tokenizer:
        tokenizer.write(" ")
    seen.append(fingerprint(folder))
    assert len(set(seen)) == 4


def test_rank_zero_reports_the_assets_that_the_model_has(folder):
    assets = start(folder).report().assets
    assert assets.files == {path.name: path.read_bytes() for path in folder.glob("*.json")}
    assert assets.vocab_size == checkpoints.VOCAB_SIZE


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not JSON"),
        (lambda f: (f / "config.json").write_text("[]"), "config.json is not a JSON object"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda f: (f / "model.safetensors").unlink(), "must be in the safetensors format"),
        (lambda f: os.truncate(f / "model.safetensors", 9000), "not a readable safetensors file"),
        (lambda f: write_index(f, "part-2.safetensors"), "has no part-2.safetensors"),
        (lambda f: write_index(f, "../model/model.safetensors"), "outside the model's folder"),
        (lambda f: edit_tensors(f, {DOWN: None}), f"has no tensor {DOWN}"),
        (lambda f: edit_tensors(f, {"lm_head.weight": None}), "has no tensor lm_head.weight"),
        (lambda f: edit_tensors(f, {DOWN: torch.ones(96, 8)}), "calls for [96, 160]"),
        (lambda f: edit_tensors(f, {DOWN: torch.ones(96, 160).char()}), "quantization is not"),
        (lambda f: edit_tensors(f, {f"{DOWN}_scale": torch.ones(())}), "weight_scale has no place"),
        (lambda f: edit_tensors(f, {DOWN.replace("1", "3"): torch.ones(())}), "has no place"),
        (lambda f: edit_tensors(f, {DOWN.replace("weight", "bias"): torch.ones(())}), "no place"),
    ],
)
def test_a_damaged_model_is_refused_with_the_cause(folder, damage, words):
    damage(folder)
    with pytest.raises(FatalError) as raised:
        start(folder)
    assert raised.value.cause is Cause.MODEL_LOAD_FAILED
    assert words in raised.value.message


@pytest.mark.parametrize("name", ["/" + "x" * 300, "~no-such-user/model"])
def test_a_path_that_cannot_be_looked_at_is_refused(name):
    with pytest.raises(FatalError, match=r"ModelLoadFailed: spec\.model\.name: "):
        locate(name)


@pytest.mark.parametrize(
    "checkpoint",
    [
        checkpoints.tiny_llama,
        checkpoints.tiny_llama3,
        checkpoints.tiny_qwen2,
        checkpoints.tiny_qwen3,
    ],
)
def test_the_size_of_the_weights_counts_every_tensor(checkpoint):
    config = parse_config(locate(str(checkpoint())).config())
    stored = sum(tensor.nbytes for tensor in load_file(checkpoint() / "model.safetensors").values())
    assert weight_bytes(config, partition_of(config, Shape(), 0)) == stored


def test_a_checkpoint_may_hold_rope_frequencies_and_a_head_that_the_config_ties(folder):
    def logits():
        return start(folder).model.logits(torch.ones(1, 96))

    untied = logits()
    edit_tensors(folder, {"model.layers.2.self_attn.rotary_emb.inv_freq": torch.ones(16)})
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(logits(), untied)


def test_a_cpu_gets_a_full_context_and_more_where_that_is_cheap():
    fields = locate(str(checkpoints.tiny_llama())).config()

    def tokens(layers, memory):
        return 16 * budget.cpu_blocks(
            parse_config(fields | {"num_hidden_layers": layers}), 16, memory
        )

    assert tokens(3, 2**35) >= 16 * 1100
    assert tokens(3000, 2**35) == tokens(3, 2**20) == checkpoints.CONTEXT_TOKENS + 16
    assert start(checkpoints.tiny_llama(), kv_cache_tokens=33).report().blocks == 3


def test_weights_beyond_the_memory_are_refused_before_they_are_fetched(folder):
    config = json.loads((folder / "config.json").read_text()) | {"intermediate_size": 2**36}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    with pytest.raises(FatalError, match=r"OutOfMemory: a rank's weights need \d+\.\d GiB"):
        start(folder)


@pytest.mark.parametrize("command", [Allocate(2**36, 0), Allocate(1, 2**36)])
def test_a_cache_beyond_the_memory_is_refused(command):
    with pytest.raises(FatalError, match=r"OutOfMemory: .* lower kvCacheTokens, hostCacheTokens"):
        start(checkpoints.tiny_llama()).allocate(command)


def test_a_failed_allocation_is_explained_and_other_errors_are_not():
    explained = pytest.raises(FatalError, match=r"OutOfMemory: no room for it \(.*\); shrink it")
    with explained, budget.explaining_exhaustion("it", "shrink it"):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError), budget.explaining_exhaustion("it", "shrink it"):
        torch.empty(-1)
