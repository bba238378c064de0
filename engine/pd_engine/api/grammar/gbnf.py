"""Converts a grammar from GBNF, which vLLM's and llama.cpp's clients write, to Lark.

llguidance's converter is Python whose time grows with the square of the number of rules. So it runs
in a short-lived process, which can be stopped and does not hold the coordinator's interpreter lock.
"""

import re
import signal
import subprocess
import sys
from functools import lru_cache

from llguidance.gbnf_to_lark import gbnf_to_lark

from pd_engine.api.http import limits

_WALL_SECONDS = 30
_REFUSED = 3
_ROOT_RULE = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)


def is_gbnf(source: str) -> bool:
    return _ROOT_RULE.search(source) is not None


@lru_cache(maxsize=64)
def to_lark(source: str) -> str:
    """Raises ValueError with the reason. Call it in a thread."""
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=source.encode(),
        capture_output=True,
        timeout=_WALL_SECONDS,
        start_new_session=True,  # Otherwise a Ctrl-C would kill it, and look like a bad grammar.
    )
    if done.returncode < 0:
        raise ValueError(f"it takes more than {limits.SCHEMA_CPU_SECONDS} s to convert")
    if done.returncode == _REFUSED:
        raise ValueError(done.stdout.decode())
    done.check_returncode()
    return done.stdout.decode()


def main() -> None:
    source = sys.stdin.buffer.read().decode()
    signal.setitimer(signal.ITIMER_PROF, limits.SCHEMA_CPU_SECONDS)
    try:
        text, status = gbnf_to_lark(source), 0
    except Exception as error:  # The converter raises a plain Exception.
        text, status = str(error), _REFUSED
    signal.setitimer(signal.ITIMER_PROF, 0)
    sys.stdout.buffer.write(text.encode())
    sys.exit(status)


if __name__ == "__main__":
    main()
