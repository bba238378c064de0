"""Clients that keep a fleet busy while a test looks at it."""

import random
import threading
from contextlib import contextmanager, suppress

import httpx

from tests.support.fleet_waiting import DEADLINE_SECONDS


def complete(url, prompt, max_tokens, client=httpx, **headers):
    body = {"model": "chat", "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    return client.post(
        f"{url}/v1/completions", json=body, headers=headers, timeout=DEADLINE_SECONDS
    )


@contextmanager
def traffic(url, *, clients=2, prompt_tokens=64, max_tokens=16, shared_tokens=0):
    """Each client sends a new prompt when its last is answered. A killed worker stops none."""
    stop = threading.Event()

    def send():
        with httpx.Client() as client:
            while not stop.is_set():
                own = random.choices(range(3, 500), k=prompt_tokens - shared_tokens)
                with suppress(httpx.TransportError):
                    if complete(url, [7] * shared_tokens + own, max_tokens, client).is_success:
                        continue
                stop.wait(0.1)

    threads = [threading.Thread(target=send) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
