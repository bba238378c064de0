"""Compiles each new grammar in a process of its own (grammar/trial.py), and remembers the result."""

import asyncio
import hashlib
import re
import subprocess
import sys
from collections import Counter

from msgspec.structs import replace

from pd_engine.api.errors import excerpt, invalid
from pd_engine.api.grammar import gbnf
from pd_engine.api.grammar.rules import check_length
from pd_engine.api.http import limits
from pd_engine.api.http.intake import Ticket
from pd_engine.api.request import AnswerGrammar, GenerationRequest
from pd_engine.api.threads import FairPool
from pd_engine.protocol.errors import Code, RequestError

_MOST_RUNNING = 4
_MOST_REMEMBERED = 4096
_WALL_SECONDS = 30
_POSITION_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n\s+\d+ \|.*", re.DOTALL)


def _trial(grammar: bytes) -> str:
    """Returns why the grammar cannot be used, or an empty string if it can."""
    trial = subprocess.run(
        [sys.executable, "-m", "pd_engine.api.grammar.trial"],
        input=grammar,
        capture_output=True,
        timeout=_WALL_SECONDS,
        start_new_session=True,  # Otherwise a Ctrl-C would kill it, and look like a bad grammar.
    )
    if trial.returncode < 0:
        return f"it takes more than {limits.SCHEMA_CPU_SECONDS} s or too much memory to compile"
    if trial.returncode:
        raise RuntimeError(f"the grammar's trial failed: {trial.stderr.decode(errors='replace')}")
    return excerpt(" ".join(_POSITION_IN_GRAMMAR.sub("", trial.stdout.decode()).split()), 300)


class GrammarChecker:
    def __init__(self) -> None:
        self._threads = FairPool(_MOST_RUNNING)
        self._started_by: Counter[str] = Counter()
        """For each tenant, the trials that are waiting or running."""
        self._faults: dict[bytes, str] = {}
        self._trials: dict[bytes, asyncio.Future[str]] = {}

    async def check(self, grammar: str, param: str) -> None:
        """Raises `RequestError`, naming `param`, unless the grammar is safe to send to a worker."""
        source = grammar.encode()
        key = hashlib.sha256(source).digest()
        fault = self._faults.get(key)
        if fault is None:
            fault = await asyncio.shield(self._trials.get(key) or self._start(key, source))
        if fault:
            raise invalid(param, f"the schema cannot be used: {fault}")

    async def in_lark(self, request: GenerationRequest) -> GenerationRequest:
        """Converts GBNF. That waits for a process, so it takes none of the API's threads."""
        assert isinstance(request.response_pattern, AnswerGrammar)
        source, param = request.response_pattern.source, request.response_param
        check_length(len(source), param)
        if not gbnf.is_gbnf(source):
            return request
        try:
            lark = await self._threads.run(Ticket.current(), lambda: gbnf.to_lark(source))
        except ValueError as error:
            reason = excerpt(str(error), 300)
            raise invalid(param, f"the grammar cannot be used: {reason}") from None
        return replace(request, response_pattern=AnswerGrammar(lark))

    def close(self) -> None:
        self._threads.close()

    def _start(self, key: bytes, source: bytes) -> asyncio.Future[str]:
        ticket, most = Ticket.current(), limits.WAITING_SCHEMAS
        tenant = ticket.tenant
        if len(self._trials) >= most and self._started_by[tenant.name] >= most * tenant.share:
            raise RequestError(Code.OVERLOADED, "too many new schemas are waiting to be compiled")

        def remember(trial: asyncio.Future[str]) -> None:
            del self._trials[key]
            self._started_by -= Counter([tenant.name])
            if not trial.cancelled() and trial.exception() is None:
                self._faults[key] = trial.result()
            if len(self._faults) > _MOST_REMEMBERED:
                del self._faults[next(iter(self._faults))]

        self._started_by[tenant.name] += 1
        run = self._threads.run(ticket, lambda: _trial(source))
        trial = self._trials[key] = asyncio.create_task(run)
        trial.add_done_callback(remember)
        return trial
