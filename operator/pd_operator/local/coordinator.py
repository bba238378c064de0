"""Keeps one coordinator running, as a Deployment would.

Every coordinator inherits the same two listening sockets. So while one is being replaced, a client's
connection waits in the kernel's queue and is never refused. Workers find each successor in a file.
"""

import logging
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from pd_admin.assignments import ASSIGNMENTS_PATH, SignedAssignments
from pd_admin.fleet import FLEET_PATH, FleetView
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import Problem
from pd_operator.local.ports import LOOPBACK, api_scheme, free_port, url_of
from pd_operator.local.process import Launcher, Process
from pd_operator.plan.actions import AssignRoles
from pd_operator.plan.blueprint import EXIT_SECONDS
from pd_operator.plan.causes import explain
from pd_operator.plan.environment import variables
from pd_operator.plan.observed import Coordinators

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 2
_MIN_SILENCE_SECONDS = 10
_STARTUP_SECONDS = 120
_MAX_BACKOFF_SECONDS = 30


@dataclass
class _Instance:
    process: Process
    environment: Mapping[str, str]
    link_port: int
    answered: bool = False
    silent_seconds: float = 0
    """The sum of the polls that timed out. A pause of this process therefore does not count."""
    kill_at: float | None = None


class LocalCoordinator:
    def __init__(
        self,
        launcher: Launcher,
        api: socket.socket,
        admin: socket.socket,
        coordinator_list: Path,
        dashboard_port: int,
    ) -> None:
        self._launcher = launcher
        self._api, self._admin = api, admin
        self._coordinator_list = coordinator_list
        self._listed_ports: list[int] = []
        self._has_warned = False
        self._dashboard_port = dashboard_port
        self.api_url, self.admin_url = url_of(api, api_scheme()), url_of(admin)
        self._current: _Instance | None = None
        self._former: list[_Instance] = []
        self._environment: Mapping[str, str] = {}
        """The settings of the next coordinator. They lag behind the spec while the rollout is
        paused."""
        self._retry_at = 0.0
        self.failures = 0
        """The number of coordinators in a row that ended without ever answering."""
        self.problem: Problem | None = None

    @property
    def processes(self) -> list[Process]:
        return [instance.process for instance in self._instances]

    @property
    def _instances(self) -> list[_Instance]:
        return [*self._former, self._current] if self._current else self._former

    async def ask(self, session: aiohttp.ClientSession, wanted: Mapping[str, str]) -> Coordinators:
        """Polls /admin/fleet.

        An answer from a former coordinator is ignored, as it is shutting down.
        """
        current, answer = self._current, None
        if current and current.process.exit is None:
            try:
                timeout = aiohttp.ClientTimeout(_ANSWER_SECONDS)
                async with session.get(self.admin_url + FLEET_PATH, timeout=timeout) as response:
                    answer = FleetView.model_validate_json(await response.read())
            except TimeoutError:
                current.silent_seconds += _ANSWER_SECONDS
            except (aiohttp.ClientError, ValueError):
                pass
            if answer and answer.pid == current.process.pid:
                current.answered, current.silent_seconds = True, 0
                self.failures, self.problem = 0, None
            else:
                answer = None
        living = [instance for instance in self._instances if instance.process.exit is None]
        # As with a readiness probe, one slow answer from a busy coordinator changes nothing.
        ready = [
            each for each in living if each.answered and each.silent_seconds < _MIN_SILENCE_SECONDS
        ]
        return Coordinators(
            ready=len(ready),
            settled=ready == living and [each.environment for each in ready] == [wanted],
            outdated=bool(self._environment) and self._environment != wanted,
            problem=self.problem,
            answers=[answer],
        )

    async def assign(self, session: aiohttp.ClientSession, action: AssignRoles) -> None:
        body = SignedAssignments.of(action.assignments, self._launcher.secret).to_json()
        url, timeout = self.admin_url + ASSIGNMENTS_PATH, aiohttp.ClientTimeout(_ANSWER_SECONDS)
        try:
            async with session.post(url, json=body, timeout=timeout) as response:
                response.raise_for_status()
        except (TimeoutError, aiohttp.ClientError) as error:
            log.warning("Cannot send assignments to the coordinator: %s", str(error) or "timed out")

    async def reconcile(self, wanted: Mapping[str, str], spec: PDClusterSpec) -> None:
        if not (spec.rollout.paused and self._environment):
            self._environment = wanted
        now, environment, timeouts = time.monotonic(), self._environment, spec.timeouts
        if self._current:
            self._check(self._current, timeouts.replace_seconds)
        self._former = [instance for instance in self._former if instance.process.exit is None]
        is_due = (
            self._current.environment != environment if self._current else now >= self._retry_at
        )
        if is_due and (link_port := self._list_next_port()):
            await self._start(environment, link_port)
        for instance in self._former:
            if instance.kill_at is None and self._current and self._current.answered:
                instance.kill_at = now + timeouts.drain_seconds + EXIT_SECONDS
                instance.process.terminate()
            elif instance.kill_at is not None and now >= instance.kill_at:
                instance.process.kill()

    def _check(self, current: _Instance, replace_seconds: float) -> None:
        limit_seconds = (
            max(replace_seconds, _MIN_SILENCE_SECONDS) if current.answered else _STARTUP_SECONDS
        )
        if current.process.exit:
            problem = explain(current.process.exit)
            self._record_failure(current, problem.reason, problem.message)
        elif current.silent_seconds >= limit_seconds:
            current.process.kill()
            self._record_failure(
                current, "CoordinatorLost", f"silent for {current.silent_seconds:g} s"
            )

    def _record_failure(self, current: _Instance, reason: str, message: str) -> None:
        self.problem = Problem(reason=reason, message=f"coordinator: {message}")
        log.warning("%s", self.problem.message)
        self.failures += not current.answered
        self._retry_at = time.monotonic() + min(self.failures, _MAX_BACKOFF_SECONDS)
        self._former.append(current)
        self._current = None

    def _list_next_port(self) -> int | None:
        """Tells the workers where the next coordinator will listen, and returns that port.

        If the file cannot be written, only a port that it already lists will do.
        """
        in_use = [instance.link_port for instance in self._instances]
        ports, draft = [*in_use, free_port()], self._coordinator_list.with_suffix(".new")
        try:
            draft.write_text("".join(f"{LOOPBACK}:{port}\n" for port in ports))
            draft.replace(self._coordinator_list)
        except OSError as error:
            spare = next((port for port in self._listed_ports if port not in in_use), None)
            if not (spare or self._has_warned):
                self._has_warned = True
                waits = "The new coordinator starts once there is room in TMPDIR"
                log.warning("Cannot write %s: %s. %s", draft, error.strerror, waits)
            return spare
        self._listed_ports, self._has_warned = ports, False
        return ports[-1]

    async def _start(self, environment: Mapping[str, str], link_port: int) -> None:
        if self._current:
            log.info("Replacing the coordinator, whose settings have changed")
            self._former.append(self._current)
            self._current = None
        ours = variables(
            link_port=link_port,
            port_fd=self._api.fileno(),
            admin_port_fd=self._admin.fileno(),
            dashboard_port=self._dashboard_port,
        )
        process = await self._launcher.start(
            "coordinator", {**environment, **ours}, [self._api, self._admin]
        )
        self._current = _Instance(process, environment, link_port)
