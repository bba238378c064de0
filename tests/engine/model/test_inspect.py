"""`pd-engine inspect`, against what loaded ranks really hold."""

import json
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from pd_engine import main
from tests.engine.model.test_config import LLAMA
from tests.support import checkpoints
from tests.support.ranks import poisoned_cache, start

SMOLLM2 = LLAMA | {"vocab_size": 49152, "tie_word_embeddings": True, "dtype": "bfloat16"}


@pytest.fixture
def inspect(capsys, monkeypatch):
    def run(*arguments):
        """Returns the exit status, the standard output and the standard error."""
        monkeypatch.setattr(sys, "argv", ["pd-engine", "inspect", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main.main()
        return exited.value.code, *capsys.readouterr()

    return run


def folder_with(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("checkpoint", [checkpoints.tiny_qwen2, checkpoints.tiny_olmo2])
def test_the_figures_are_those_of_the_checkpoint_and_of_a_real_cache(inspect, checkpoint):
    model = checkpoint()
    status, output, _ = inspect(model, "-o", "json")
    found = json.loads(output)

    stored = sum(tensor.nbytes for tensor in load_file(model / "model.safetensors").values())
    assert (status, found["weightFormat"]) == (0, "plain")
    assert found["weightBytesPerRank"] == found["weightBytes"] == stored
    assert found["kvBytesPerToken"] == poisoned_cache(start(model)).blocks[0].nbytes // 16
    assert found["contextTokens"] == checkpoints.CONTEXT_TOKENS


def test_a_quantized_model_is_named_and_counted_in_packed_bytes(inspect, tmp_path):
    def found(change, *arguments):
        folder = folder_with(tmp_path, SMOLLM2 | change)
        return json.loads(inspect(folder, *arguments, "-o", "json")[1])

    embedding, matrices, norms = 49152 * 576, 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 61 * 576
    rounded = found({}, "--quantize", "Int4")
    assert rounded["weightFormat"] == "plain, rounded to int4 in groups of 32"
    assert rounded["weightBytes"] == 2 * norms + matrices * 19 // 32 + embedding * 34 // 32
    awq = found({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64}})
    assert (awq["weightFormat"], awq["notes"]) == ("AWQ int4 in groups of 64", [])
    assert awq["weightBytes"] == 2 * (embedding + norms) + matrices * 35 // 64
    [note] = found({"quantization_config": {"quant_method": "fp8"}})["notes"]
    assert note.startswith("Activations keep the model's dtype")


def test_an_fp8_cache_is_half_the_size(inspect, tmp_path):
    output = inspect(folder_with(tmp_path, SMOLLM2), "--kv-cache-dtype", "fp8", "-o", "json")[1]
    assert json.loads(output)["kvBytesPerToken"] == 23040 // 2


def test_a_shape_is_sized_by_its_largest_rank(inspect, tmp_path):
    shape = ["--tensor-parallel", 4, "--pipeline-parallel", 2]
    found = json.loads(inspect(folder_with(tmp_path, SMOLLM2), *shape, "-o", "json")[1])

    # The third rank of the last stage has three query heads, where the first has two.
    layer = (3 + 1 + 1 + 3) * 64 * 576 + 3 * 384 * 576 + 2 * 576
    assert found["weightBytesPerRank"] == 2 * (15 * layer + 576 + 12288 * 576)
    assert (found["family"], found["weightBytes"]) == ("llama", 2 * 134_515_008)
    assert (found["kvBytesPerToken"], found["kvBytesPerTokenPerRank"]) == (23040, 23040 // 6)
    shapes = found["shapes"]
    assert shapes["tensorParallel"] == [*range(1, 10)]
    assert shapes["pipelineParallel"] == [*range(1, 31)]
    assert [split["tensorParallel"] for split in shapes["evenSplits"]] == [1, 3, 9]


@pytest.mark.parametrize(
    ("change", "arguments", "reason", "words"),
    [
        ({"model_type": "mamba"}, [], "ModelLoadFailed", 'model_type = "mamba" is an unsupported'),
        ({"quantization_config": {"quant_method": "hqq"}}, [], "ModelLoadFailed", "quant_method"),
        ({}, ["--tensor-parallel", 16], "InvalidTopology", "use tensorParallel 1 to 9"),
    ],
)
def test_what_cannot_be_served_exits_with_2_and_the_reason(
    inspect, tmp_path, change, arguments, reason, words
):
    folder = folder_with(tmp_path, SMOLLM2 | change)
    status, output, errors = inspect(folder, *arguments)
    assert (status, output) == (2, "")
    assert words in errors

    status, output, _ = inspect(folder, *arguments, "-o", "json")
    error = json.loads(output)["error"]
    assert (status, error["reason"]) == (2, reason)
    assert errors == f"{reason}: {error['message']}\n"


def test_a_config_file_is_enough_and_torch_is_never_imported(tmp_path):
    (tmp_path / "small.json").write_text(json.dumps(SMOLLM2))
    script = "import sys; sys.modules['torch'] = None; from pd_engine.main import main; main()"
    command = [sys.executable, "-c", script, "inspect", tmp_path / "small.json"]
    lines = [
        " ".join(line.split()) for line in subprocess.check_output(command, text=True).split("\n")
    ]
    assert "Weights 256.6 MiB, and 256.6 MiB on the largest rank" in lines
    assert "3 × 1 3 85.6 MiB 60.0 MiB" in lines
