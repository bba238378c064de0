import json
import subprocess
import sys

SCRIPT = """
import logging, sys
from pd_engine import logs
logs.configure("worker-0", sys.argv[1])
logging.getLogger("pd_engine.test").warning("bad %s", "a\\nforged \\x1b[2J", extra={"request_id": "r1"})
"""


def logged(log_format):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, log_format], capture_output=True, text=True
    )
    [line] = done.stderr.splitlines()
    return line


def test_text_from_outside_cannot_forge_a_line_or_drive_the_terminal():
    assert logged("text").endswith(r"worker-0 warning: bad a\nforged \x1b[2J request_id=r1")


def test_json_lines_carry_the_request_id():
    line = json.loads(logged("json"))
    assert (line["message"], line["request_id"]) == ("bad a\nforged \x1b[2J", "r1")
