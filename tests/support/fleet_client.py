"""A small client of /v1/completions that gives token ids, and checks that an answer ends once."""

import contextlib
import http.client
import json
import socket
import threading
from dataclasses import dataclass, field

from tests.support.fleet_waiting import DEADLINE_SECONDS, until


@dataclass
class Answer:
    prompt: list[int] | str
    max_tokens: int | None = None
    status: int | None = None
    request_id: str | None = None
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    usage: dict | None = None
    error: dict | None = None
    broken: bool = False
    """The connection ended before the answer did."""
    events: list[dict] = field(default_factory=list, repr=False)
    """The body, or each event of a stream."""

    @property
    def code(self):
        """`ok`, `broken`, or the error's code."""
        return self.error["code"] if self.error else "broken" if self.broken else "ok"


class Call:
    """One request, sent at once and read on a thread. `answer` grows as tokens arrive."""

    def __init__(self, port, body, headers=None):
        self.answer = Answer(body["prompt"], body.get("max_tokens"))
        self._streamed = body.get("stream", False)
        self._failure = None
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE_SECONDS)
        headers = {"content-type": "application/json"} | (headers or {})
        self._connection.request("POST", "/v1/completions", json.dumps(body), headers)
        self._socket = self._connection.sock
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    @property
    def done(self):
        return not self._thread.is_alive()

    def wait_for_tokens(self, count):
        until(lambda: len(self.answer.tokens) >= count or self.done, every=0.002)
        assert len(self.answer.tokens) >= count, self.result()
        return self

    def cancel(self):
        """Hangs up, as a client that leaves does."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        return self.result()

    def result(self):
        self._thread.join()
        if self._failure:
            raise self._failure
        return self.answer

    def _read(self):
        try:
            with contextlib.closing(self._connection), self._connection.getresponse() as response:
                self.answer.status = response.status
                self.answer.request_id = response.getheader("x-request-id")
                if self._streamed and response.status == 200:
                    self._read_events(response)
                else:
                    self._take(json.loads(response.read()))
        except (ConnectionError, http.client.HTTPException):
            self.answer.broken = True
        except Exception as failure:
            self._failure = failure

    def _read_events(self, response):
        lines = (line for line in response if line.startswith(b"data: ") and line.endswith(b"\n"))
        for line in lines:
            if line == b"data: [DONE]\n":
                assert self.answer.finish_reason or self.answer.error, "no ending before [DONE]"
                assert not list(lines), "an event after [DONE]"
                return
            self._take(json.loads(line.removeprefix(b"data: ")))
        self.answer.broken = True

    def _take(self, event):
        answer = self.answer
        answer.events.append(event)
        if event.get("error") or event.get("choices"):
            assert not (answer.error or answer.finish_reason), f"{event} came after the ending"
        answer.error = event.get("error") or answer.error
        answer.usage = event.get("usage") or answer.usage
        for choice in event.get("choices", [])[:1]:
            answer.tokens += choice.get("token_ids") or []
            answer.text += choice["text"]
            answer.finish_reason = choice["finish_reason"]
