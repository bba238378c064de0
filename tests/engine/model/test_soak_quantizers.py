"""Checkpoints that AutoRound and ModelOpt themselves write, against the weights that they compute with.

Both bring many dependencies, so they are installed into a folder of their own, and run in a process.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pd_engine.checkpoint.tensors import Checkpoint
from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.loader import Loader
from tests.support import checkpoints
from tests.support.ranks import start

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]

PACKAGES = ["auto-round==0.16.1", "nvidia-modelopt==0.49.0", "accelerate"]
"""They are installed without their dependencies, since those include another torch."""
COMPANIONS = ["datasets", "nvidia-ml-py", "omegaconf", "pulp<4", "py-cpuinfo", "scipy"]
RECIPES = [
    *("gptq-4", "gptq-8", "gptq-4-shuffled", "gptq_v2-4", "awq-4"),
    *("FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    *("INT8_WEIGHT_ONLY_CFG", "NVFP4_DEFAULT_CFG", "MXFP4_DEFAULT_CFG", "MXFP8_DEFAULT_CFG"),
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    packages, out = checkpoints.cache_folder() / "quantizers", tmp_path_factory.mktemp("written")
    if not (packages / "modelopt").exists():
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-compile",
            "--target",
            packages,
        ]
        subprocess.run([*install, *COMPANIONS], check=True)
        subprocess.run([*install, "--no-deps", *PACKAGES], check=True)
    # AutoRound's reader takes a `g_idx` only for a square matrix.
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    source = checkpoints.tiny_checkpoint(
        "llama", **sizes, num_attention_heads=8, num_key_value_heads=8
    )
    script = Path(__file__).with_name("other_quantizers.py")
    subprocess.run([sys.executable, script, packages, source, out, *RECIPES], check=True)
    return out


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_checkpoint_is_read_as_its_writer_reads_it(written, recipe):
    expected = load_file(written / f"{recipe}.safetensors")
    assert len(expected) == 7 * checkpoints.LAYERS
    startup = start(written / recipe)
    assert not startup.fallback
    model, source = startup.model, Checkpoint([written / recipe / "model.safetensors"])
    loader = Loader(source, model.kernels, model.device, torch.float32, 0)
    tolerance = 1e-6 if recipe.isupper() else 2**-10  # AutoRound multiplies in float16
    for name, weight in expected.items():
        matrix = Matrix(name, *weight.shape, range(3, 101), range(21, 120))
        read = model.config.weight_format.read(loader, matrix).float()
        torch.testing.assert_close(read, weight[3:101, 21:120], rtol=tolerance, atol=0)
