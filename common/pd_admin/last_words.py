"""Picks from the end of another program's log the words that say why it exited."""

import re

MAX_CHARACTERS = 700
_ERROR = re.compile(r"\b\w{0,80}(Error|Exception): .*|\berror: .*")


def last_words(log: str) -> str:
    """The first error is the cause. vLLM's last says only that its engine failed to start."""
    error = _ERROR.search(log)
    words = error[0] if error else " ".join(log.strip().splitlines()[-3:])
    return " ".join(words.split())[:MAX_CHARACTERS]
