"""`pd-engine doctor` as a real process. Faults are planted from outside, by a `sitecustomize`."""

import json
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from pd_engine.doctor.stages import STAGES
from tests.support.checkpoints import cache_folder
from tests.support.fleet_waiting import until

pytestmark = pytest.mark.slow

HANG = """
    if "devices" in sys.orig_argv:
        child = subprocess.Popen(["sleep", "600"])
        pathlib.Path("pids.part").write_text(f"{os.getpid()} {child.pid}")
        os.rename("pids.part", "pids")
        time.sleep(600)
"""


def start(folder, *arguments, plant=""):
    (folder / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(folder / "tmp")}
    # Compiling for the CPU takes half a minute, unless torch finds an earlier run's cache.
    environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
    if plant:
        imports = "import os, pathlib, subprocess, sys, time\n"
        (folder / "sitecustomize.py").write_text(imports + textwrap.dedent(plant))
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "pd_engine.main", "doctor", *arguments]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def run(folder, *arguments, plant=""):
    """Returns the exit status, and each stage's checks by name."""
    doctor = start(folder, "-o", "json", *arguments, plant=plant)
    report = json.loads(doctor.communicate()[0])
    assert report["pending"] == []
    assert list((folder / "tmp").glob("pd-doctor-*")) == []
    stages = {s["name"]: {c["name"]: c for c in s["checks"]} for s in report["stages"]}
    return doctor.returncode, stages


def outcomes(checks):
    return {check["outcome"] for check in checks.values()}


def assert_planted_processes_end(folder):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids = [int(pid) for pid in (folder / "pids").read_text().split()]
    until(lambda: not any(map(runs, pids)))


@pytest.mark.timers
@pytest.mark.timeout(600)
def test_every_stage_passes_on_the_cpu(tmp_path):
    status, stages = run(tmp_path, "--full", "--device", "cpu")

    assert [
        c for checks in stages.values() for c in checks.values() if c["outcome"] == "failed"
    ] == []
    assert status == 0
    assert list(stages) == [stage.name for stage in STAGES]
    saved = json.loads((tmp_path / "doctor-report.json").read_text())
    assert [stage["name"] for stage in saved["stages"]] == list(stages)

    faults = [f"{role} is {how}" for role in ("prefill", "decode") for how in ("frozen", "killed")]
    expected = {
        "logprobs": [
            f"{p}, {g} graphs" for p in ("prefill", "decode") for g in ("with", "without")
        ],
        "speed": ["limits", "batch 1, greedy", "batch 8, top_p", "prefill"],
        "fleet": [f"{t}, {c}" for t in ("Nixl", "Tcp") for c in ("tokens", "handoff", *faults)],
        "ranks": ["Qwen3", "sampling", "host cache", "cache size", "prefill 1×1, decode 2×1"],
        "baseline": ["batch 1, greedy, compiled", "prefill, not compiled"],
    }
    expected["fleet"].append("Nixl, handoff from a replacement")
    for stage, names in expected.items():
        assert [stages[stage][name]["outcome"] for name in names] == ["ok"] * len(names)
    assert "timesOurs" in stages["baseline"]["batch 1, greedy, compiled"]["figures"]


def test_a_model_that_computes_wrongly_fails_the_logprobs_and_the_fleet(tmp_path):
    wrong_rope = """
        if "logprobs" in sys.orig_argv or os.environ.get("PDCLUSTER_ROLE") == "decode":
            from pd_engine.checkpoint.files import ModelFiles

            config = ModelFiles.config
            ModelFiles.config = lambda files: config(files) | {"rope_theta": 10_000.0}
    """
    status, stages = run(tmp_path, "--stage=logprobs", "--stage=fleet", plant=wrong_rope)

    assert status == 1
    assert stages["logprobs"].pop("load")["outcome"] == "ok"
    assert outcomes(stages["logprobs"]) == {"failed"}
    for transport in ("Nixl", "Tcp"):
        assert "is wrong: one worker prefers another" in stages["fleet"][transport]["found"]


@pytest.mark.timers
def test_a_hang_in_one_stage_leaves_a_report_of_the_others(tmp_path):
    chosen = ["--stage=devices", "--stage=speed", "--time-limit=40"]
    status, stages = run(tmp_path, *chosen, plant=HANG)

    assert status == 1
    assert "did not end within" in stages["devices"]["time limit"]["found"]
    assert outcomes(stages["speed"]) == {"ok"}
    assert_planted_processes_end(tmp_path)


def test_a_crash_keeps_the_checks_before_it_and_shows_where_it_was(tmp_path):
    crash = """
        if "devices" in sys.orig_argv:
            import psutil

            psutil.virtual_memory = os.abort
    """
    status, stages = run(tmp_path, "--stage=devices", plant=crash)

    assert status == 1
    assert list(stages["devices"]) == ["software", "crash"]
    assert "SIGABRT" in stages["devices"]["crash"]["found"]
    assert "in _processor" in stages["devices"]["crash"]["detail"]


def test_the_comparison_with_transformers_can_only_warn(tmp_path):
    crash = 'if "baseline" in sys.orig_argv: os._exit(3)'
    status, stages = run(tmp_path, "--stage=baseline", plant=crash)
    assert (status, outcomes(stages["baseline"])) == (0, {"warning"})


def test_sigterm_ends_the_stage_and_the_report_says_what_is_missing(tmp_path):
    doctor = start(tmp_path, "--stage=devices", "--report=report.json", plant=HANG)
    until((tmp_path / "pids").exists)
    doctor.terminate()
    doctor.communicate()

    assert doctor.returncode == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["outcome"], report["pending"]) == ("failed", ["devices"])
    assert list((tmp_path / "tmp").iterdir()) == []
    assert_planted_processes_end(tmp_path)


def test_asking_for_a_gpu_that_is_not_there_says_why_and_runs_nothing_more(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    doctor = start(tmp_path, "--full", "--device=cuda")
    text = doctor.communicate()[0]

    assert doctor.returncode == 1
    assert "FAILED   driver: " in text
    assert "What to do: " in text
    assert "Traceback" not in text
    report = json.loads((tmp_path / "doctor-report.json").read_text())
    assert report["pending"] == [stage.name for stage in STAGES[1:]]
