"""A worker whose rank cannot start ends with one line that says why."""

import json
import shutil

import pytest

from pd_engine.models import FAMILIES
from tests.support.checkpoints import tiny_llama
from tests.support.fleet import Fleet


@pytest.fixture(scope="module")
def fleet():
    with Fleet(environment={"CUDA_VISIBLE_DEVICES": ""}) as fleet:
        yield fleet


def last_words(fleet, **settings):
    [pod] = fleet.start_worker("decode", **settings).pods
    assert pod.wait() == 1
    assert "Traceback" not in pod.log
    return pod.last_words


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "/no/such/model"}, "ModelLoadFailed: spec.model.name: there is no folder"),
        (
            {"pipeline_parallel": 4},
            "InvalidTopology: pipelineParallel 4 is more than the model's 3",
        ),
        ({"device": "Cuda"}, "NoGpu: "),
        ({"kv_cache_tokens": 2**40}, "OutOfMemory: a rank's weights and the KV of"),
    ],
)
def test_settings_that_cannot_work(fleet, settings, words):
    assert last_words(fleet, **settings).startswith(words)


def test_an_unsupported_architecture(fleet, tmp_path):
    model = shutil.copytree(tiny_llama(), tmp_path / "model")
    (model / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    assert last_words(fleet, model=model) == (
        'ModelLoadFailed: config.json: model_type = "mamba" is an unsupported architecture; '
        f"the engine runs {', '.join(FAMILIES)}"
    )
