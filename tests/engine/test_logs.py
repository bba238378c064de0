import json
import logging
import subprocess
import sys

from pd_engine import logs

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


def test_one_kind_of_warning_cannot_fill_the_log_and_what_was_left_out_is_counted():
    def record(seconds, line=1):
        fields = {"levelno": logging.WARNING, "lineno": line, "created": seconds}
        return logging.makeLogRecord(fields)

    budget = logs._Budget()
    assert sum(budget.filter(record(count / 1000)) for count in range(1000)) == logs.LINES_A_WINDOW
    assert budget.filter(record(1, line=2))
    assert budget.filter(later := record(logs.WINDOW_SECONDS))
    assert later.left_out == 1000 - logs.LINES_A_WINDOW
