"""How an engine process ends: with its parent, and with one line that says why."""

import contextlib
import logging
import os
import threading
from pathlib import Path
from typing import NoReturn

from pd_engine.protocol.errors import FatalError

log = logging.getLogger(__name__)


def exit_with_parent(lifeline_fd: int) -> None:
    """A pipe closes however its holder dies, even by SIGKILL, on Linux and macOS alike."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            while os.read(lifeline_fd, 1):
                pass
        os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def exit_fatally(error: FatalError, termination_log: str) -> NoReturn:
    """Skips all destructors: destroying a NIXL agent with a read in flight aborts its source."""
    log.error("%s", error)
    if termination_log:
        with contextlib.suppress(OSError):
            Path(termination_log).write_text(str(error))
    os._exit(1)
