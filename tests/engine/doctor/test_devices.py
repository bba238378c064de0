"""The doctor names the cause and the way out for each thing that keeps a machine from its GPU."""

from dataclasses import replace

import pytest

from pd_engine.doctor import devices
from pd_engine.doctor.check import Outcome
from pd_engine.doctor.driver import DriverFacts, diagnose
from pd_engine.doctor.workload import LLAMA_8B, workload_for_gpus

SOUND = DriverFacts(cards=1, device_files=1, driver_cuda=(13, 0), torch_cuda="13.0", torch_gpus=1)
NO_LIBRARY = {"driver_cuda": None, "torch_gpus": 0}


@pytest.mark.parametrize("torch_cuda", ["12.8", "13.0", "13.2"])
def test_a_driver_serves_any_torch_up_to_its_major_version(torch_cuda):
    assert diagnose(replace(SOUND, torch_cuda=torch_cuda)).outcome is Outcome.OK


@pytest.mark.parametrize(
    ("changes", "cause", "remedy"),
    [
        ({"torch_cuda": None, "torch_gpus": 0}, "built without CUDA", "CUDA engine image"),
        ({"driver_cuda": (12, 4)}, "supports CUDA 12.4", "a driver for CUDA 13"),
        (
            NO_LIBRARY | {"library_folder": "/usr/local/nvidia/lib64"},
            "the loader does not find it",
            "add /usr/local/nvidia/lib64 to LD_LIBRARY_PATH",
        ),
        (NO_LIBRARY, "a GPU under /dev", "NVIDIA_DRIVER_CAPABILITIES"),
        (NO_LIBRARY | {"device_files": 0}, "has 1 NVIDIA GPU", "request nvidia.com/gpu"),
        (NO_LIBRARY | {"device_files": 0, "cards": 0}, "no NVIDIA GPU", "a GPU node"),
        (
            {"init_error": "CUDA_ERROR_NO_DEVICE", "visible_devices": ""},
            "CUDA_VISIBLE_DEVICES=''",
            "unset it",
        ),
        ({"init_error": "CUDA_ERROR_NO_DEVICE"}, "NO_DEVICE", "request nvidia.com/gpu"),
        ({"init_error": "CUDA_ERROR_SYSTEM_NOT_READY"}, "NOT_READY", "fabricmanager"),
        ({"init_error": "CUDA_ERROR_UNKNOWN"}, "CUDA_ERROR_UNKNOWN", "nvidia-smi"),
        ({"torch_gpus": 0}, "torch sees no GPU", "--gpus all"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(changes, cause, remedy):
    check = diagnose(replace(SOUND, **changes))
    assert check.outcome is Outcome.FAILED
    assert cause in check.found
    assert remedy in check.remedy


def test_a_missing_c_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    assert devices.c_compiler().outcome is Outcome.OK
    monkeypatch.setenv("PATH", str(tmp_path))
    check = devices.c_compiler()
    assert (check.outcome, "install gcc" in check.remedy) == (Outcome.FAILED, True)


def test_a_cache_folder_that_cannot_be_made_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    assert devices.triton_cache().outcome is Outcome.OK
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    check = devices.triton_cache()
    assert (check.outcome, str(tmp_path / "file") in check.found) == (Outcome.FAILED, True)


@pytest.mark.parametrize(
    ("gpus", "gibibytes", "layers", "topologies"),
    [(1, 79, 32, 0), (2, 139, 32, 2), (8, 39, 12, 4), (1, 15, 2, 0)],
)
def test_the_model_and_the_topologies_fit_the_gpus(gpus, gibibytes, layers, topologies):
    workload = workload_for_gpus(gpus, gibibytes * 2**30)
    assert workload.config == LLAMA_8B | {"num_hidden_layers": layers}
    assert len(workload.topologies) == topologies
