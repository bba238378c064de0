"""A model's folder: its fingerprint, the files that count, and every way in which it can be wrong."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pd_engine.checkpoint.files import locate
from pd_engine.models.config import parse_config, partition_of, weight_bytes
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.topology import Shape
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


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def write_index(folder, name):
    (folder / "model.safetensors").rename(folder / "part-1.safetensors")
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
        (lambda f: edit_config(f, transformers_weights="/a.safetensors"), "outside the model's"),
        (lambda f: edit_config(f, transformers_weights="a.bin"), 'weights = "a.bin" is invalid'),
        (lambda f: edit_tensors(f, {DOWN: None}), f"has no tensor {DOWN}"),
        (lambda f: edit_tensors(f, {"lm_head.weight": None}), "has no tensor lm_head.weight"),
        (lambda f: edit_tensors(f, {DOWN: torch.ones(96, 8)}), "calls for [96, 160]"),
        (lambda f: edit_tensors(f, {DOWN: torch.ones(96, 160).char()}), "for unquantized floats"),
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


def test_the_weights_are_those_that_transformers_loads(folder):
    from transformers import AutoModelForCausalLM

    def check(expected):
        [path] = locate(str(folder)).weights()
        assert path.name == expected
        theirs = AutoModelForCausalLM.from_pretrained(folder).get_parameter(DOWN)
        assert torch.equal(load_file(path)[DOWN], theirs)

    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "old.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "old.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    check("old.safetensors")
    edit_tensors(folder, {DOWN: torch.ones(96, 160)})
    check("model.safetensors")
    edit_config(folder, transformers_weights="model.safetensors.index.json")
    check("old.safetensors")


@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "W4A16_AWQ"}},
            "quantization.quant_algo",
        ),
        ("hf_quant_config.json", {"quant_algo": "NVFP4_SVD"}, "quant_algo"),
        ("quantize_config.json", {"bits": 3, "group_size": 128}, "bits"),
        ("quant_config.json", {"w_bit": 4, "version": "GEMV"}, "version"),
    ],
)
def test_a_file_beside_the_config_is_refused_by_the_key_at_fault(folder, name, content, key):
    (folder / name).write_text(json.dumps(content))
    (folder / "model.safetensors").unlink()
    with pytest.raises(FatalError, match=rf"ModelLoadFailed: {name}: {key} = \S+ is not impl"):
        start(folder)


def test_a_quantization_file_that_names_no_method_changes_nothing(folder):
    before = fingerprint(folder)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null}}')
    assert fingerprint(folder) == before


def test_a_checkpoint_may_hold_leftovers_and_a_head_that_the_config_ties(folder):
    def logits():
        return start(folder).model.logits(torch.ones(1, 96))

    untied = logits()
    leftovers = [
        "model.layers.2.self_attn.rotary_emb.inv_freq",
        "model.layers.2.self_attn.rotary_emb.cos_cached",
        "model.layers.2.self_attn.rotary_emb.sin_cached",
        "model.layers.0.mlp.down_proj._extra_state",
        "model.rotary_emb.inv_freq",
        "model.position_ids",
        "v_head.summary.weight",
    ]
    edit_tensors(folder, {name: torch.ones(16) for name in leftovers})
    edit_config(folder, tie_word_embeddings=True)
    assert torch.equal(logits(), untied)
