"""Requests to a fleet, with no retries, and checks of their answers against `transformers`."""

import itertools
import json
import secrets
import threading
import time
from contextlib import contextmanager

import httpx

from e2e.support import models
from e2e.support.cluster import PATIENCE_SECONDS, until
from e2e.support.fleet import NAME
from tests.support.reference import assert_greedy, random_prompt

_seeds = itertools.count()


def new_prompt(length=40):
    return random_prompt(length, seed=next(_seeds))


class Stream:
    """One greedy completion, read in the background."""

    def __init__(self, url, prompt, max_tokens):
        self.prompt = prompt
        self.max_tokens = max_tokens
        self.tokens = []
        self.errors = []
        self.last_token_at = self.ended_at = None
        self._thread = threading.Thread(target=self._read, args=[url], daemon=True)
        self._thread.start()

    def wait_for_tokens(self, count):
        until(lambda: len(self.tokens) >= count or self.ended_at, f"{count} tokens")
        assert not self.ended_at, f"it ended early, after {len(self.tokens)} tokens: {self.errors}"
        return self

    def end(self):
        self._thread.join(PATIENCE_SECONDS)
        assert self.ended_at, "the request never ended"
        return self

    def assert_complete(self):
        assert (self.end().errors, len(self.tokens)) == ([], self.max_tokens), vars(self)

    def assert_right(self, model=models.TINY):
        self.assert_complete()
        assert_greedy(models.folder() / model, self.prompt, self.tokens)

    def is_answer_of(self, model):
        try:
            self.assert_right(model)
        except AssertionError:
            return False
        return True

    def _read(self, url):
        body = {
            "model": NAME,
            "prompt": self.prompt,
            "max_tokens": self.max_tokens,
            "temperature": 0,
        }
        body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
        body["cache_salt"] = secrets.token_hex(8)  # so that all of its KV is handed over
        options = {"timeout": PATIENCE_SECONDS, "trust_env": False, "verify": False}
        try:
            with httpx.stream("POST", f"{url}/v1/completions", json=body, **options) as response:
                if response.status_code != 200:
                    self.errors.append(f"{response.status_code} {response.read().decode()}")
                else:
                    for line in response.iter_lines():
                        self._take(line)
        except httpx.HTTPError as error:
            self.errors.append(repr(error))
        finally:
            self.ended_at = time.monotonic()

    def _take(self, line):
        if line.startswith("data: {"):
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                self.errors.append(event["error"]["code"])
            for choice in event.get("choices", []):
                self.tokens += choice.get("token_ids") or []
                self.last_token_at = time.monotonic()


def assert_serves(fleet, model=models.TINY):
    Stream(fleet.url, new_prompt(), 12).assert_right(model)


@contextmanager
def constant_load(fleet, answered_by=(models.TINY,)):
    """Requests run from before the block until after it. Each must be one model's, throughout."""
    url, streams, stop = fleet.url, [], threading.Event()

    prompts = itertools.cycle([random_prompt(length) for length in range(20, 60, 3)])

    def client():
        while not stop.wait(0.25):  # leaves a small machine room to start workers
            streams.append(Stream(url, next(prompts), 24).end())

    clients = [threading.Thread(target=client, daemon=True) for _ in range(2)]
    for thread in clients:
        thread.start()
    try:
        until(lambda: streams, "a first answer")
        yield streams
        before = len(streams)
        until(lambda: len(streams) > before + 2 * len(clients), "answers after the change")
    finally:
        stop.set()
    for thread in clients:
        thread.join()
    assert [stream.errors for stream in streams if stream.errors] == []
    for stream in streams:
        assert any(map(stream.is_answer_of, answered_by)), f"{stream.prompt} -> {stream.tokens}"
    fleet.wait_until_idle()
