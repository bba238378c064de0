"""How `pdcluster up` ends: when it is killed or hurried, and when it cannot start."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.checkpoints import tiny_llama
from tests.support.fleet_waiting import until
from tests.support.specs import manifest
from tests.support.up import DEADLINE_SECONDS, FREE_PORTS, Up

pytestmark = pytest.mark.timers

DECODE_ONLY = {"prefill": {"replicas": 0}}


def failure(folder, spec=None, **options):
    """The exit code and the last line."""
    with Up(folder, spec, wait=False, **options) as up:
        up.wait_for_exit()
        assert "Traceback" not in up.output
        until(lambda: not up.descendants())
        last = up.output.splitlines()[-1]
        assert up.output.count(last.rpartition("): ")[2]) == 1, up.output
        return up.process.returncode, last


def wait_for_ranks(up, count):
    def started():
        return [w for w in up.workers(state=None) if psutil.Process(w["pid"]).children()]

    up.wait_until(lambda: len(started()) == count, "the ranks")


def test_no_child_outlives_a_sigkill_not_even_a_stopped_one(tmp_path):
    with Up(tmp_path, wait=False) as up:
        wait_for_ranks(up, 2)
        leader = psutil.Process(up.workers("decode", state=None)[0]["pid"])
        os.killpg(leader.pid, signal.SIGSTOP)
        until(lambda: leader.status() == psutil.STATUS_STOPPED)
        assert len(up.descendants()) >= 5
        up.process.kill()
        until(lambda: not up.descendants())


def test_a_second_signal_does_not_wait_for_the_drain(tmp_path):
    with Up(tmp_path, DECODE_ONLY | {"timeouts": {"drainSeconds": 3600}}, wait=False) as up:
        wait_for_ranks(up, 1)
        os.kill(up.fleet()["pid"], signal.SIGSTOP)
        up.process.terminate()
        up.wait_for_output("Press Ctrl-C again")
        assert up.stop() == 0
        until(lambda: not up.descendants())


def test_a_missing_model_ends_the_first_start(tmp_path):
    code, line = failure(tmp_path, {"model": {"name": "/no/such/model"}})
    assert code == 1
    assert "cannot start (ModelLoadFailed)" in line
    assert "/no/such/model" in line


def test_an_unsupported_architecture_ends_the_first_start(tmp_path):
    model = shutil.copytree(tiny_llama(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config |= {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    (model / "config.json").write_text(json.dumps(config))
    code, line = failure(tmp_path, DECODE_ONLY | {"model": {"name": str(model)}})
    assert code == 1
    assert "mamba" in line.lower()


@pytest.mark.parametrize("option", FREE_PORTS[::2])
def test_a_taken_port_is_named_with_the_option_that_moves_it(tmp_path, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, line = failure(tmp_path, options=(*FREE_PORTS, option, str(port)))
    assert code == 1
    assert f"port {port} on 127.0.0.1 is already in use" in line
    assert f"with {option} " in line


def test_a_misspelt_field_starts_nothing(tmp_path):
    code, line = failure(tmp_path, {"decode": {"replica": 2}})
    assert code == 2
    assert line.endswith("chat.yaml: spec.decode.replica: unknown field; did you mean replicas?")


def test_without_the_engine_extra_it_says_what_to_install():
    without_torch = (
        "import sys; sys.modules['torch'] = None; from pd_operator.cli.main import main; main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", without_torch, "up", "/dev/stdin", *FREE_PORTS],
        input=json.dumps(manifest()),
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "pdcluster[engine]" in line
