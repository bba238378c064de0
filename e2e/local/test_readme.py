"""The README's first commands, as written but for the ports."""

import os
import re
import signal
import subprocess
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.fleet_processes import free_port
from tests.support.fleet_waiting import until

CHECKOUT = Path(__file__).parents[2]
README = (CHECKOUT / "README.md").read_text()


def output_of(command):
    done = subprocess.run(command, shell=True, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(1200)
def test_a_newcomer_gets_a_streamed_answer_and_ctrl_c_leaves_nothing(tmp_path):
    section = README.partition("## Try it")[2].partition("\n## ")[0]
    run, curl, tools = re.findall(r"```sh\n(.*?)\n```", section, re.DOTALL)
    status, trace, drill = tools.splitlines()
    port, admin = free_port(), free_port()
    flags = f"FLAGS=--port {port} --admin-port {admin} --dashboard-port {free_port()}"
    log = tmp_path / "log"
    with log.open("w") as sink:
        make = subprocess.Popen(
            [*run.split(), flags], cwd=CHECKOUT, stdout=sink, stderr=sink, process_group=0
        )
    try:
        until(lambda: "chat is ready" in log.read_text() or make.poll() is not None, 900, 0.2)
        assert make.poll() is None, log.read_text()

        events = output_of(curl.replace(":8000", f":{port}")).split("\n\n")
        assert len(events) > 5 and events[-2] == "data: [DONE]" and '"error"' not in events[-3]
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = client.chat.completions.create(
            model="chat", messages=question, temperature=0, max_tokens=24, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        assert "chat-decode-0" in output_of(f"{status} --admin-port {admin}")
        assert "handoff" in output_of(f"{trace} --admin-port {admin}")
        one_fault = "--role decode --fault kill"
        assert "worker_lost" in output_of(f"{drill} --port {port} --admin-port {admin} {one_fault}")

        fleet = psutil.Process(make.pid).children(recursive=True)
        assert len(fleet) >= 6  # up, a coordinator, two leaders and their ranks
        os.killpg(make.pid, signal.SIGINT)
        make.wait(120)
        assert [process for process in fleet if process.is_running()] == []
    finally:
        if make.poll() is None:
            os.killpg(make.pid, signal.SIGKILL)
