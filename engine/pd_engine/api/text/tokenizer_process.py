"""Keeps a large tokenizer in a process of its own.

The tokenizers library holds the GIL for as long as it parses a tokenizer, which can be over a second.
In the coordinator that would stop every stream when a rollout brings a new model. So a child process
parses it and does the encoding, and the coordinator keeps only a table of the tokens.
"""

import os
import signal
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue
from typing import Any

from pd_engine.api.heap import share_one_heap
from pd_engine.api.text.tokenizer import Tokenizer

IN_PROCESS_BYTES = 256 * 1024
"""A tokenizer.json of this size is parsed in a few milliseconds."""
_PIPES = 8
"""More than the API has threads, so that a short text never waits for a long one."""


def load_tokenizer(tokenizer_json: bytes) -> Tokenizer:
    kind = Tokenizer if len(tokenizer_json) <= IN_PROCESS_BYTES else ChildTokenizer
    return kind(tokenizer_json)


class _Child:
    """The process ends when its pipes close, so it cannot outlive its parent or this object."""

    def __init__(self, tokenizer_json: bytes) -> None:
        ours, theirs = zip(*(Pipe() for _ in range(_PIPES)), strict=True)
        numbers = [pipe.fileno() for pipe in theirs]
        command = [sys.executable, "-m", __name__, *map(str, numbers)]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=numbers)
        weakref.finalize(self, _reap, self.process)
        self._pipes: LifoQueue[Connection] = LifoQueue()
        for pipe, other_end in zip(ours, theirs, strict=True):
            other_end.close()
            self._pipes.put(pipe)
        self.call("load", tokenizer_json)

    def call(self, method: str, *arguments: object, **named: object) -> Any:
        pipe = self._pipes.get()
        try:
            pipe.send((method, arguments, named))
            error, result = pipe.recv()
        except (EOFError, ConnectionError):
            self.process.kill()
            code = self.process.wait()
            raise ChildProcessError(f"the tokenizer's process exited ({code})") from None
        finally:
            self._pipes.put(pipe)
        if error:
            raise ValueError(error)
        return result


def _reap(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    threading.Thread(target=process.wait, daemon=True).start()


class ChildTokenizer(Tokenizer):
    """`encode` and `decode` block, so call them in a thread. They replace a child that has died."""

    def __init__(self, tokenizer_json: bytes) -> None:
        self._json = tokenizer_json
        self._child = _Child(tokenizer_json)
        self._lock = threading.Lock()
        self.special, self.added = self._child.call("added_tokens")
        self._spellings: list[str] = self._child.call("all_spellings")
        self._all_bytes: list[bytes] = self._child.call("all_bytes")
        self._ids = {spelling: token for token, spelling in enumerate(self._spellings) if spelling}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokens: list[int] = self._call("encode", text, add_special_tokens=add_special_tokens)
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self._call("decode", tokens))

    def find(self, spelling: str) -> int | None:
        return self._ids.get(spelling)

    def spelling(self, token: int) -> str:
        return self._spellings[token] if token < len(self._spellings) else ""

    def bytes_of(self, token: int) -> bytes:
        return self._all_bytes[token] if token < len(self._all_bytes) else b""

    def _call(self, method: str, *arguments: object, **named: object) -> Any:
        try:
            return self._living_child().call(method, *arguments, **named)
        except (
            ChildProcessError
        ):  # It died during the call, or so shortly before that it looked alive.
            return self._living_child().call(method, *arguments, **named)

    def _living_child(self) -> _Child:
        with self._lock:
            if self._child.process.poll() is not None:
                self._child = _Child(self._json)
            return self._child


class _Served(Tokenizer):
    """The child's side."""

    def __init__(self) -> None:
        pass

    def load(self, tokenizer_json: bytes) -> None:
        super().__init__(tokenizer_json)

    def added_tokens(self) -> tuple[frozenset[int], dict[str, int]]:
        return self.special, self.added

    def all_spellings(self) -> list[str]:
        last = max(self._tokenizer.get_vocab().values(), default=-1)
        return [self.spelling(token) for token in range(last + 1)]

    def all_bytes(self) -> list[bytes]:
        return [self._work_out_bytes(token) for token in range(len(self.all_spellings()))]

    def serve(self, pipe: Connection) -> None:
        answer: tuple[str | None, object]
        try:
            while True:
                method, arguments, named = pipe.recv()
                try:
                    answer = None, getattr(self, method)(*arguments, **named)
                except BaseException as error:  # A panic in the library is not an `Exception`.
                    answer = str(error) or type(error).__name__, None
                pipe.send(answer)
                del arguments, answer
        finally:
            os._exit(0)


if __name__ == "__main__":
    # A signal to the whole process group starts the coordinator's drain, which still needs this.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    share_one_heap()
    served = _Served()
    for descriptor in sys.argv[1:]:
        threading.Thread(target=served.serve, args=[Connection(int(descriptor))]).start()
