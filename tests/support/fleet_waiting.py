"""Waiting on a condition, with a deadline that only a hang should reach."""

import inspect
import time

DEADLINE_SECONDS = 120


def until(condition, seconds=DEADLINE_SECONDS, every=0.02):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(
                f"not true after {seconds} s: {inspect.getsource(condition).strip()}"
            )
        time.sleep(every)
    return value
