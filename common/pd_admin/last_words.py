"""Picks from the end of another program's log the words that say why it exited."""

import re

MAX_CHARACTERS = 700
_ERROR = re.compile(r"\b\w{0,80}(Error|Exception): .*|\berror: .*")
_HARMLESS = re.compile(r"\b(DEBUG|INFO|WARNING) \d")
"""Such a line may quote an error that has not happened."""


def last_words(log: str) -> str:
    """The first error is the cause. vLLM's last says only that its engine failed to start."""
    lines = (line for line in log.splitlines() if not _HARMLESS.search(line))
    error = next(filter(None, map(_ERROR.search, lines)), None)
    words = error[0] if error else " ".join(log.strip().splitlines()[-3:])
    return " ".join(words.split())[:MAX_CHARACTERS]
