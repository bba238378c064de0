"""Formats the operator's log lines, as text on a terminal and as JSON in a pod.

The format equals the engine's, because a local fleet prints both to one terminal. The code is not
shared, since the operator may not import the engine. Pass fields as `extra={"cluster": ...}`.
"""

import json
import logging
import os
from datetime import UTC, datetime

# kopf adds `settings` and `k8s_skip` to its log records, and they are not worth printing.
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "settings", "k8s_skip"}
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


def _extra_fields(record: logging.LogRecord) -> dict[str, object]:
    return {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}


class _Text(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        facts = "".join(f" {key}={value}" for key, value in _extra_fields(record).items())
        line = f"{self.formatTime(record, '%H:%M:%S')} {self._process} {level}{record.message}"
        return (line + facts).translate(_ESCAPES)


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
            **_extra_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(process: str, log_format: str | None = None) -> None:
    """Without `log_format`, follow PDCLUSTER_LOG_FORMAT, or else use JSON in a pod."""
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    chosen = log_format or os.environ.get("PDCLUSTER_LOG_FORMAT") or ("json" if in_pod else "text")
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(process) if chosen == "json" else _Text(process))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("pd_operator").setLevel(logging.INFO)
