"""`pdcluster status`: a fleet's workers, their load and their memory, once or as they change."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from pd_admin.fleet import FleetView
from pd_operator.api.manifest import ManifestError, parse_spec
from pd_operator.api.names import ROLES
from pd_operator.api.status import PDClusterStatus
from pd_operator.cli.display import Format, Output, open_console, plain, table
from pd_operator.cli.errors import TargetError
from pd_operator.cli.target import (
    AdminPort,
    Context,
    Host,
    Kubeconfig,
    Name,
    Namespace,
    Target,
    connect,
)
from pd_operator.plan.fleet import combine
from pd_operator.presentation.autoscaling import AutoscalingSummary, summarize
from pd_operator.presentation.overview import Health, WorkerRow, health, health_without_status, rows

_WATCH_SECONDS = 1
_STYLES = dict.fromkeys(("Lost", "Failed", "Degraded", "Unavailable"), "red") | {
    "Ready": "green",
    "Asleep": "dim",
}


def status(
    name: Name = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow it until Ctrl-C.")] = False,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
    host: Host = "127.0.0.1",
    admin_port: AdminPort = 8001,
) -> None:
    """Show a fleet's workers, their load and their KV memory.

    \b
    Examples:
      pdcluster status
      pdcluster status chat -n serving --watch
      pdcluster status chat -o json | jq '.workers[].state'
    """
    with connect(
        name,
        namespace=namespace,
        context=context,
        kubeconfig=kubeconfig,
        host=host,
        admin_port=admin_port,
    ) as target:
        console = open_console()
        report = _fetch(target)
        if watch:
            with suppress(KeyboardInterrupt):
                _follow(_changes(target, report), output, console)
        elif output is Format.JSON:
            print(json.dumps(report.to_json(), indent=2))
        else:
            console.print(report.to_text())


@dataclass(frozen=True)
class _Report:
    name: str
    namespace: str | None
    status: PDClusterStatus | None
    """This is None for a local fleet, where only the coordinator is asked."""
    fleet: FleetView
    warning: str | None = None
    autoscaling: AutoscalingSummary | None = None

    @property
    def health(self) -> Health:
        return health(self.status) if self.status else health_without_status(self.fleet)

    @property
    def rows(self) -> list[WorkerRow]:
        return [row for role in ROLES for row in rows(role, self.status, self.fleet)]

    def to_json(self) -> dict[str, Any]:
        """Returns the coordinators' combined /admin/fleet, with the operator's status beside it."""
        left_out = {"cluster", "pid", "dashboard_port", "uptime_seconds", "load"}
        return self.fleet.model_dump(exclude=left_out) | {
            "name": self.name,
            "namespace": self.namespace,
            "health": self.health.model_dump(),
            "warning": self.warning,
            "autoscaling": self.autoscaling.to_json() if self.autoscaling else None,
            "status": self.status.to_json() if self.status else None,
        }

    def to_text(self) -> RenderableType:
        return Group(*self._heading(), "", _workers(self.rows), *_notes(self.rows))

    def _heading(self) -> Iterator[Text]:
        now, requests, waiting = self.health, self.fleet.requests, self.fleet.waiting
        title = f"{self.namespace}/{self.name}" if self.namespace else self.name
        cause = ": ".join(filter(None, (now.reason, now.message)))
        yield plain(title, "bold") + "  " + _state(now.state) + plain(f"  {cause}".rstrip())
        if self.status:
            for label, pool in (("Prefill:", self.status.prefill), ("Decode:", self.status.decode)):
                yield plain(
                    f"{label:10}{pool.ready_replicas} of {pool.desired_replicas} ready, "
                    f"{pool.updated_replicas} at revision {pool.revision}"
                )
            if (switching := self.status.role_switching) and not switching.possible:
                yield plain(f"Roles:    {switching.message}", "yellow")
        yield plain(
            f"Requests: {requests.active} active, {requests.queued} queued "
            f"({waiting.prefill} for prefill, {waiting.decode} for decode)"
        )
        if summary := self.autoscaling:
            yield plain(f"Target:   {summary.headline}", "yellow" if summary.missing_target else "")
            verb = "wants" if summary.applied else "recommends"
            for role, chosen in summary.pools.items():
                yield plain(f"Autoscaler {verb} {chosen.desired_replicas} {role}: {chosen.reason}")
        if self.warning:
            yield plain(f"Warning:  {self.warning}", "yellow")


def _fetch(target: Target) -> _Report:
    cluster = target.cluster
    if cluster is None:
        return _fetch_local(target)
    resource = cluster.resource()
    known = PDClusterStatus.model_validate(resource.get("status") or {})
    autoscaling = None
    with suppress(ManifestError):  # The conditions report a spec that cannot be read.
        autoscaling = summarize(parse_spec(resource.get("spec", {})), known)
    try:
        fleet = combine(target.fleets())
        warning = f"no answer from {', '.join(target.silent)}" if target.silent else None
    except TargetError as error:
        # The operator's status is still shown, since it may explain why the coordinators are down.
        fleet, warning = combine([]), str(error)
    return _Report(cluster.name, cluster.namespace, known, fleet, warning, autoscaling)


def _fetch_local(target: Target) -> _Report:
    """Only `pdcluster up` knows what its autoscaler decided, and its dashboard tells."""
    fleet = combine(target.fleets())
    warning = autoscaling = None
    if fleet.dashboard_port:
        try:
            listed = target.ask_dashboard(fleet.dashboard_port, "/api/clusters")
            for cluster in listed["clusters"]:
                if cluster["name"] == fleet.cluster and cluster.get("autoscaling"):
                    autoscaling = AutoscalingSummary.model_validate(cluster["autoscaling"])
        except (TargetError, KeyError, TypeError, ValueError):
            warning = f"the dashboard on port {fleet.dashboard_port} gave no word of autoscaling"
    return _Report(fleet.cluster, None, None, fleet, warning, autoscaling)


def _changes(target: Target, first: _Report) -> Iterator[_Report]:
    """Yields a report whenever it changes, and keeps going while a coordinator restarts."""
    report, shown = first, None
    while True:
        if (document := report.to_json()) != shown:
            shown = document
            yield report
        time.sleep(_WATCH_SECONDS)
        try:
            report = _fetch(target)
        except TargetError as error:
            report = _Report(first.name, first.namespace, None, combine([]), str(error))


def _follow(reports: Iterator[_Report], output: Format, console: Console) -> None:
    if output is Format.JSON:
        for report in reports:
            print(json.dumps(report.to_json()), flush=True)
    elif console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for report in reports:
                live.update(report.to_text(), refresh=True)
    else:
        for report in reports:
            console.print(time.strftime("%H:%M:%S"), report.to_text(), "")


def _workers(found: list[WorkerRow]) -> RenderableType:
    if not found:
        return "No workers yet."
    made = table(
        "WORKER", "STATE", "REVISION", "TP×PP", "ROUTES", "BUSY", "KV HELD", "CACHED", "KERNELS"
    )
    for row in found:
        figures = ["-"] * 5
        if (view := row.view) and view.blocks.total and row.state != "Lost":
            figures = [
                f"{view.tensor_parallel}×{view.pipeline_parallel}",
                str(view.routes),
                f"{view.busy_ratio:.0%}",
                f"{view.blocks.held}/{view.blocks.total}",
                str(view.blocks.cached),
            ]
        made.add_row(
            plain(row.name),
            _state(row.state),
            plain(row.revision),
            *figures,
            plain(row.kernels or "-"),
        )
    return made


def _notes(found: list[WorkerRow]) -> list[Text]:
    notes = []
    for row in found:
        if row.note:
            notes.append(plain(f"{row.name}: {row.note.kind}: {row.note.text}"))
        for warning in row.warnings:
            notes.append(plain(f"{row.name}: {warning.reason}: {warning.message}", "yellow"))
        if row.view and row.view.blocks.quarantined:
            notes.append(plain(f"{row.name}: {row.view.blocks.quarantined} blocks quarantined"))
    return [Text(), *notes] if notes else []


def _state(state: str) -> Text:
    return plain(state, _STYLES.get(state, "yellow"))
