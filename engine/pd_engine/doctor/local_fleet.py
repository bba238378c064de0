"""A coordinator and its workers as real processes on loopback, and a client of its HTTP ports."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from pd_engine.doctor.check import REPORT_A_BUG, CheckError, Context
from pd_engine.doctor.stage_process import tail, wait_until_gone
from pd_engine.settings import PREFIX

Json = dict[str, Any]

_POLL_SECONDS = 0.05
_REQUEST_SECONDS = 60
_REPORTING_SECONDS = 5
"""A wait gives up this long before the stage is killed, so that it can say what it waited for."""


@dataclass
class Answer:
    prompt: list[int]
    request_id: str = ""
    tokens: list[int] = field(default_factory=list)
    endings: list[str] = field(default_factory=list)
    """Each finish reason or error code. A sound answer has one, and nothing comes after it."""
    message: str = ""
    ended_at: float = 0

    def take(self, event: Json) -> None:
        if error := event.get("error"):
            self.endings.append(error["code"])
            self.message = error["message"]
        for choice in event.get("choices", []):
            if self.endings:
                self.endings.append("a token after the ending")
            self.tokens += choice.get("token_ids") or []
            self.endings += filter(None, [choice["finish_reason"]])


class EngineProcess:
    """`pd-engine PROGRAM`. A signal reaches its ranks too, as when a whole pod dies or freezes."""

    def __init__(self, program: str, settings: Json, log: Path, fds: tuple[int, ...] = ()) -> None:
        self.name, self.incarnation = settings.get("name", program), settings.get("incarnation")
        self.log = log
        environment = {k: v for k, v in os.environ.items() if not k.startswith(PREFIX)}
        environment |= {PREFIX + key.upper(): str(value) for key, value in settings.items()}
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "pd_engine.main", program],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=fds,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send_signal(self, number: signal.Signals) -> list[psutil.Process]:
        members = []
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.alive:
                parent = psutil.Process(self._process.pid)
                members = [parent, *parent.children(recursive=True)]
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)
        return members


class LocalFleet:
    def __init__(self, context: Context, settings: Json, http: aiohttp.ClientSession) -> None:
        self._context, self._http = context, http
        self._killed: list[psutil.Process] = []
        self.processes: dict[str, EngineProcess] = {}
        """Those that should be running: the coordinator, and a worker for each role."""
        with _listener() as api, _listener() as admin:
            with _listener() as link:
                link_port = link.getsockname()[1]
            self._api, self._admin = (
                f"http://127.0.0.1:{s.getsockname()[1]}" for s in (api, admin)
            )
            self._settings = settings | {
                "secret": secrets.token_hex(16),
                "device": context.device.capitalize(),
                "link_port": link_port,
                "coordinators": f"127.0.0.1:{link_port}",
            }
            fds = {"port_fd": api.fileno(), "admin_port_fd": admin.fileno()}
            self.processes["coordinator"] = EngineProcess(
                "coordinator", self._settings | fds, self._new_log(), tuple(fds.values())
            )

    def start_worker(self, role: str, **settings: Any) -> None:
        wait_until_gone(self._killed)  # A GPU's memory is free only once its process has gone.
        own = {"role": role, "name": role, "incarnation": secrets.token_hex(4), **settings}
        self.processes[role] = EngineProcess("worker", self._settings | own, self._new_log())

    def kill(self, name: str) -> None:
        self._killed += self.processes.pop(name).send_signal(signal.SIGKILL)

    def close(self) -> None:
        for name in list(self.processes):
            self.kill(name)
        wait_until_gone(self._killed)

    def view(self, status: Json, role: str) -> Json:
        """The entry of this role's worker in `/admin/fleet`, which is empty until it has joined."""
        incarnation = self.processes[role].incarnation
        return next((w for w in status["workers"] if w["incarnation"] == incarnation), {})

    async def ready(self) -> Json:
        def is_ready(status: Json) -> bool:
            states = [self.view(status, role).get("state") for role in ("prefill", "decode")]
            return states == ["Ready", "Ready"] and status["canServe"]

        remedy = f"allow more time with --time-limit; if the logs show no progress, {REPORT_A_BUG}"
        return await self.until(is_ready, "both workers were Ready", remedy=remedy)

    async def until(
        self, holds: Callable[[Json], bool], what: str, seconds: float = 0, remedy: str = ""
    ) -> Json:
        """Polls `/admin/fleet`. Without `seconds`, it may take what is left of the stage's time."""
        seconds = seconds or self._context.seconds_left() - _REPORTING_SECONDS
        status: Json = {}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    self._require_alive()
                    with contextlib.suppress(aiohttp.ClientConnectionError):
                        if holds(status := await self.admin("fleet")):
                            return status
                    await asyncio.sleep(_POLL_SECONDS)
        found = f"{max(0, seconds):.0f} s passed before {what}"
        raise CheckError(found, remedy or REPORT_A_BUG, f"{json.dumps(status)}\n{self.logs()}")

    async def admin(self, path: str) -> Json:
        async with self._http.get(f"{self._admin}/admin/{path}") as response:
            return dict(await response.json())

    async def stream(self, prompt: list[int], max_tokens: int) -> Answer:
        """Generates greedily. An error is part of the answer."""
        answer, done = Answer(prompt), False
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._post(prompt, max_tokens, stream=True) as response:
                answer.request_id = response.headers["x-request-id"]
                if done := response.status != 200:
                    answer.take(await response.json())
                else:
                    lines = (await response.read()).splitlines()
                    events = [line[6:] for line in lines if line.startswith(b"data: ")]
                    done = events[-1:] == [b"[DONE]"]
                    for event in events[:-1]:
                        answer.take(json.loads(event))
        if not done:
            answer.endings.append(f"a broken connection, or no end in {_REQUEST_SECONDS} s")
        answer.ended_at = time.monotonic()
        return answer

    async def complete(self, prompt: list[int], max_tokens: int) -> Answer:
        answer = await self.stream(prompt, max_tokens)
        if answer.endings != ["length"] or len(answer.tokens) != max_tokens:
            found = (
                f"a request for {max_tokens} tokens got {len(answer.tokens)}, and ended with "
                f"{' and '.join(answer.endings) or 'nothing'}: {answer.message}"
            )
            raise self.error(found)
        return answer

    async def shortfalls(self, answer: Answer) -> list[float]:
        """For each token, by how much its logprob is below that of the token one worker chooses.

        The prefill worker scores the whole text alone, since a request for one token has no handoff.
        """
        text = answer.prompt + answer.tokens
        async with self._post(text, 1, echo=True, logprobs=1) as response:
            body = await response.json()
        if "error" in body:
            raise self.error(f"one worker could not score an answer: {body['error']['message']}")
        logprobs, generated = body["choices"][0]["logprobs"], slice(len(answer.prompt), len(text))
        pairs = zip(logprobs["top_logprobs"], logprobs["token_logprobs"], strict=True)
        return [max(top.values()) - chosen for top, chosen in list(pairs)[generated]]

    def error(self, found: str) -> CheckError:
        remedy = f"mend what the earlier stages found; otherwise {REPORT_A_BUG}"
        return CheckError(found, remedy, self.logs())

    def logs(self) -> str:
        return "\n".join(f"--- {p.name}\n{tail(p.log)}" for p in self.processes.values())

    def _require_alive(self) -> None:
        for process in self.processes.values():
            if not process.alive:
                last_line = tail(process.log).rpartition("\n")[2]
                raise self.error(f"the {process.name} process exited: {last_line}")

    def _post(
        self, prompt: list[int], max_tokens: int, **more: Any
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        # With a salt of its own, no request is spared its prefill or its handoff by a cached prefix.
        body |= {"return_token_ids": True, "cache_salt": secrets.token_hex(8), **more}
        return self._http.post(f"{self._api}/v1/completions", json=body)

    def _new_log(self) -> Path:
        return self._context.folder / f"process-{secrets.token_hex(4)}.log"


@contextlib.asynccontextmanager
async def local_fleet(context: Context, **settings: Any) -> AsyncIterator[LocalFleet]:
    """`settings` are fields of `pd_engine.settings`. The fleet has no workers yet."""
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_REQUEST_SECONDS)) as http:
        with contextlib.closing(LocalFleet(context, settings, http)) as fleet:
            yield fleet


def _listener() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0))
