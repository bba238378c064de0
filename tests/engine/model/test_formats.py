"""Quantized checkpoints against the weights that other projects' code reads from them."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from pd_engine.checkpoint.files import locate
from pd_engine.checkpoint.tensors import Checkpoint
from pd_engine.kernels.portable import TorchKernels
from pd_engine.kernels.quantized import Quantized
from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.formats.rounded import SCHEMES, rounded_format
from pd_engine.layers.loader import Loader
from pd_engine.models.config import parse_config
from pd_engine.protocol.errors import FatalError
from tests.support import checkpoints, mixtures, reference
from tests.support.quantized_checks import check_every_code_and_scale
from tests.support.quantizers import QUANTIZERS, quantized, write_config
from tests.support.ranks import ask, generate, poisoned_cache, start, tokens_of

DOWN = "model.layers.0.mlp.down_proj"
WHOLE = Matrix.by_rows(DOWN, 104, 288, range(104))
PARTS = [
    WHOLE,
    replace(WHOLE, rows=range(13, 77)),
    replace(WHOLE, rows=range(5, 104, 2), columns=range(64, 192)),
    replace(WHOLE, columns=range(37, 150)),
    replace(WHOLE, rows=range(103, 104), columns=range(287, 288)),
]
"""They cut groups, blocks, and the words into which codes are packed."""


def some_weight():
    chance = torch.Generator().manual_seed(0)
    weight = torch.randn(WHOLE.outputs, WHOLE.inputs, generator=chance)
    return weight * torch.rand(WHOLE.outputs, 1, generator=chance).add(0.1) + 0.05


def loader_of(folder, tensors):
    path = folder / "model.safetensors"
    save_file({DOWN + suffix: tensor.contiguous() for suffix, tensor in tensors.items()}, path)
    return Loader(Checkpoint([path]), TorchKernels(), torch.device("cpu"), torch.float32, 0)


def format_of(folder, quantizer):
    plain = json.loads((checkpoints.tiny_llama() / "config.json").read_text())
    write_config(folder, plain, quantizer)
    return parse_config(locate(str(folder)).config()).weight_format


def part_of(weight, matrix):
    return weight[list(matrix.rows)][:, matrix.columns]


@pytest.mark.parametrize("name", QUANTIZERS)
def test_any_part_of_a_matrix_is_what_an_independent_reader_gets(tmp_path, name):
    weight = some_weight()
    stored, expected = QUANTIZERS[name].store(weight)
    assert 0 < (expected - weight).norm() < 0.15 * weight.norm()
    weight_format, loader = format_of(tmp_path, QUANTIZERS[name]), loader_of(tmp_path, stored)
    # compressed-tensors reads NVFP4 only into bfloat16.
    tolerance = 2**-7 if "nvfp4" in name else 0

    for matrix in PARTS:
        read = weight_format.read(loader, matrix)
        assert isinstance(read, Quantized)
        for form in read, read.compact():
            torch.testing.assert_close(
                form.float(), part_of(expected, matrix), rtol=tolerance, atol=0
            )
    known = {piece.name for piece in weight_format.slices(WHOLE)}
    assert all(name in known or weight_format.has_no_use_for(name) for name in loader.source)


def test_every_code_and_scale_has_its_value_in_torch():
    check_every_code_and_scale(TorchKernels())


@pytest.mark.parametrize(("name", "error"), [("Int8", 0.006), ("Int4", 0.085), ("Fp8", 0.028)])
def test_rounding_gives_a_rank_the_values_of_the_whole_matrix(tmp_path, name, error):
    weight = some_weight()
    weight[0], weight[1], weight[2] = 0, weight[1].abs() + 1, weight[2] * 1e-12
    weight_format, loader = rounded_format(name), loader_of(tmp_path, {".weight": weight})
    whole = weight_format.read(loader, WHOLE).float()

    assert (whole - weight).norm() < error * weight.norm()
    assert ((whole - weight).norm(dim=1) <= 1.5 * error * weight.norm(dim=1)).all()
    for matrix in PARTS:
        read = weight_format.read(loader, matrix)
        assert torch.equal(read.float(), part_of(whole, matrix))
        held = sum(t.nbytes for t in read.compact().tensors()) - read.groups.nbytes
        assert held == sum(piece.nbytes(4) for piece in weight_format.slices(matrix))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", SCHEMES)
def test_rounding_refuses_a_weight_that_is_not_finite(tmp_path, name, value):
    weight = some_weight()
    weight[7, 100] = value
    with pytest.raises(FatalError, match=f"quantize: {DOWN} has a weight that is not finite"):
        rounded_format(name).read(loader_of(tmp_path, {".weight": weight}), WHOLE)


def assert_answers_as(startup, model):
    assert not startup.fallback and startup.model.replays
    runner = startup.runner(poisoned_cache(startup), None)
    prompts = [reference.random_prompt(length) for length in (1, 70)]
    asked = [ask(prompt, 4, logprobs=0, prompt_logprobs=0) for prompt in prompts]
    for prompt, samples in zip(prompts, generate(runner.step, asked), strict=True):
        tokens = prompt + tokens_of(samples)
        expected = reference.logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]
        scores = [*samples[0].prompt_logprobs, *(sample.logprobs for sample in samples)]
        assert [score.chosen for score in scores] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("checkpoint", "name"),
    [
        (checkpoints.tiny_llama3, "ct-int4"),
        (checkpoints.tiny_qwen2, "awq"),
        (checkpoints.tiny_llama, "modelopt-fp8"),
        (mixtures.deepseek_v3, "fp8-block"),
        (mixtures.llama4_text, "ct-fp8-channel"),
    ],
)
def test_a_quantized_model_answers_as_transformers_does_on_the_same_weights(checkpoint, name):
    stored, read = quantized(checkpoint(), name)
    assert_answers_as(start(stored), read)


def test_a_rounded_model_answers_as_transformers_does_on_the_same_weights(tmp_path):
    source, weight_format = checkpoints.tiny_llama3(), rounded_format("Int4")
    loader = Loader(Checkpoint([source / "model.safetensors"]), None, "cpu", torch.float32, 0)
    tensors = load_file(source / "model.safetensors")
    for name, tensor in list(tensors.items()):
        if tensor.dim() == 2:
            matrix = Matrix.by_rows(name.removesuffix(".weight"), *tensor.shape, range(len(tensor)))
            tensors[name] = weight_format.read(loader, matrix).float()
    folder = shutil.copytree(source, tmp_path / "model")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    assert_answers_as(start(source, quantize="Int4"), folder)


def fingerprint(model, **settings):
    return start(model, **settings).report().model.fingerprint


def test_rounding_and_a_file_beside_the_config_enter_the_fingerprint(tmp_path):
    model = checkpoints.tiny_llama()
    assert len({fingerprint(model, quantize=name) for name in [None, *SCHEMES]}) == 4

    folder = shutil.copytree(quantized(model, "modelopt-fp8")[0], tmp_path / "model")
    before = fingerprint(folder)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert fingerprint(folder) != before


def gptq_with(folder, changes, name="gptq-act-order"):
    shutil.copytree(quantized(checkpoints.tiny_llama(), name)[0], folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for key, change in changes.items():
        tensors[key] = change(tensors.get(key))
    kept = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("tensor", "change", "words"),
    [
        (
            f"{DOWN}.g_idx",
            lambda groups: groups + 1,
            "names a group that is not among the matrix's 5",
        ),
        (f"{DOWN}.g_idx", lambda groups: groups - 1, "names a group that is not among"),
        (f"{DOWN}.g_idx", lambda _: None, f"has no tensor {DOWN}.g_idx"),
        ("model.layers.0.mlp.up_proj.g_idx", lambda groups: groups.flip(0), "to different groups"),
        (f"{DOWN}.qweight", lambda codes: codes.float(), "is F32; config.json calls for int32"),
        (f"{DOWN}.scales", lambda scales: scales[:4], "calls for [5, 96]"),
        (f"{DOWN}.bias", lambda _: torch.ones(96), "bias has no place"),
        (f"{DOWN}.input_scale", lambda _: torch.ones(1), "input_scale has no place"),
        (f"{DOWN}.pre_quant_scale", lambda _: torch.ones(160), "pre_quant_scale has no place"),
    ],
)
def test_a_damaged_quantized_checkpoint_is_refused_with_the_cause(tmp_path, tensor, change, words):
    with pytest.raises(FatalError, match="ModelLoadFailed") as raised:
        start(gptq_with(tmp_path, {tensor: change}))
    assert words in raised.value.message


def test_groups_that_are_shuffled_against_the_config_are_refused(tmp_path):
    with pytest.raises(FatalError, match="g_idx shuffles the groups, but"):
        start(gptq_with(tmp_path, {f"{DOWN}.g_idx": lambda groups: groups.flip(0)}, "gptq"))


def test_early_gptq_has_biases_of_zero_and_no_group_index(tmp_path):
    changes = {f"{DOWN}.bias": lambda _: torch.zeros(96), f"{DOWN}.g_idx": lambda _: None}
    startup = start(gptq_with(tmp_path, changes, "gptq"))
    assert_answers_as(startup, quantized(checkpoints.tiny_llama(), "gptq")[1])
