"""Log lines that people read on a terminal, and that collectors parse in a pod.

Pass facts as `extra={"request_id": ...}`. Control characters are escaped, so that no text from a
client can forge a line.
"""

import json
import logging
from datetime import UTC, datetime

LINES_A_WINDOW, WINDOW_SECONDS = 50, 10

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


def _extras(record: logging.LogRecord) -> dict[str, object]:
    return {key: value for key, value in vars(record).items() if key not in _STANDARD}


class _Text(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        extras = "".join(f" {key}={value}" for key, value in _extras(record).items())
        line = f"{self.formatTime(record, '%H:%M:%S')} {self._process} {level}{record.message}"
        return (line + extras).translate(_ESCAPES)


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
            **_extras(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _Budget(logging.Filter):
    """Keeps a client from filling the log, by passing only so many lines from each place in the code.

    The next line that passes says how many were left out.
    """

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        place = record.pathname, record.lineno
        began, count = self._windows.get(place, (record.created, 0))
        if not 0 <= record.created - began < WINDOW_SECONDS:
            if count > LINES_A_WINDOW:
                record.left_out = count - LINES_A_WINDOW
            began, count = record.created, 0
        self._windows[place] = began, count + 1
        return count < LINES_A_WINDOW


def configure(process: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(process) if log_format == "json" else _Text(process))
    handler.addFilter(_Budget())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("pd_engine").setLevel(logging.INFO)
