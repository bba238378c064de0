"""Gathers the evidence on one fleet, and lays it out for `pdcluster status`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode

from rich.console import Group, RenderableType
from rich.text import Text

from pd_admin.fleet import TenantView
from pd_operator.api.manifest import ManifestError, parse_spec
from pd_operator.api.names import ROLES, Role
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus
from pd_operator.cli.display import plain, table
from pd_operator.cli.errors import SilenceError, TargetError
from pd_operator.cli.target import Target
from pd_operator.plan.fleet import combine
from pd_operator.presentation.autoscaling import summarize
from pd_operator.presentation.health import Evidence, health, reconciled
from pd_operator.presentation.overview import WorkerRow, models, rows

_STYLES = dict.fromkeys(("Lost", "Failed", "Degraded", "Unavailable"), "red") | {
    "Ready": "green",
    "Asleep": "dim",
}


@dataclass(frozen=True)
class Report:
    name: str
    namespace: str | None
    evidence: Evidence
    spec: PDClusterSpec | None = None
    warning: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Returns the coordinators' combined /admin/fleet, with the operator's status beside it."""
        left_out = {"cluster", "pid", "dashboard_port", "uptime_seconds", "load"}
        status = self.evidence.status
        autoscaling = summarize(self.spec, status) if status else None
        return self.evidence.fleet.model_dump(exclude=left_out) | {
            "name": self.name,
            "namespace": self.namespace,
            "model": models(self.spec, status)[0],
            "health": health(self.evidence).model_dump(),
            "warning": self.warning,
            "autoscaling": autoscaling.to_json() if autoscaling else None,
            "status": status.to_json() if status else None,
        }

    def to_text(self) -> RenderableType:
        found = [row for role in ROLES for row in rows(role, self.evidence)]
        tenants = _tenants(self.evidence.fleet.tenants)
        return Group(*self._heading(), "", _workers(found), *_notes(found), *tenants)

    def to_row(self) -> list[Text]:
        """The cells of `ROW_HEADINGS`."""
        verdict, model = health(self.evidence), models(self.spec, self.evidence.status)[0]
        cells = [self._ready("prefill"), self._ready("decode"), model or "-", self._cause()]
        return [plain(self.name), _state(verdict.state), *map(plain, cells)]

    def _cause(self) -> str:
        verdict = health(self.evidence)
        return ": ".join(filter(None, (verdict.reason, verdict.message)))

    def _ready(self, role: Role) -> str:
        status, found = self.evidence.status, rows(role, self.evidence)
        ready = sum(row.state == "Ready" for row in found) if self.evidence.is_confirmed else "?"
        return f"{ready} of {status.pool(role).desired_replicas if status else len(found)}"

    def _heading(self) -> Iterator[Text]:
        verdict, fleet, status = health(self.evidence), self.evidence.fleet, self.evidence.reported
        title = f"{self.namespace}/{self.name}" if self.namespace else self.name
        yield (
            plain(title, "bold")
            + "  "
            + _state(verdict.state)
            + plain(f"  {self._cause()}".rstrip())
        )
        if verdict.state != "Ready":
            yield plain(verdict.headline)
        model, next_model = models(self.spec, status)
        if model:
            yield plain(
                f"Model:    {model}" + (f", rolling out {next_model}" if next_model else "")
            )
        if status:
            for role in ROLES:
                pool, label = status.pool(role), f"{role.capitalize()}:"
                updated = f"{pool.updated_replicas} at revision {pool.revision}"
                yield plain(f"{label:10}{self._ready(role)} ready, {updated}")
            if (switching := status.role_switching) and not switching.possible:
                yield plain(f"Roles:    {switching.message}", "yellow")
        if self.evidence.is_confirmed:
            yield plain(
                f"Requests: {fleet.requests.active} active, {fleet.requests.queued} queued "
                f"({fleet.waiting.prefill} for prefill, {fleet.waiting.decode} for decode)"
            )
        if summary := summarize(self.spec, status) if status else None:
            yield plain(f"Target:   {summary.headline}", "yellow" if summary.missing_target else "")
            verb = "wants" if summary.applied else "recommends"
            for role, chosen in summary.pools.items():
                yield plain(f"Autoscaler {verb} {chosen.desired_replicas} {role}: {chosen.reason}")
        if self.warning:
            yield plain(f"Warning:  {self.warning}", "yellow")


ROW_HEADINGS = "NAME", "HEALTH", "PREFILL", "DECODE", "MODEL", "REASON"


def fetch(target: Target) -> Report:
    cluster = target.cluster
    if cluster is None:
        return _fetch_local(target)
    # The status is shown even if no coordinator answers, since it may explain why.
    answers: dict[str, Any] | None
    _, earlier = _read(cluster.resource())
    try:
        answers = target.fleets() | dict.fromkeys(target.silent)
        warning = f"no answer from {', '.join(target.silent)}" if target.silent else None
    except TargetError as error:
        were_asked = isinstance(error, SilenceError) and not cluster.is_out_of_reach
        answers, warning = dict.fromkeys(target.silent) if were_asked else None, str(error)
    resource = cluster.resource()
    spec, status = _read(resource)
    generation = resource.get("metadata", {}).get("generation")
    evidence = Evidence(status, answers, 0, cluster.passing, generation)
    evidence = reconciled(replace(evidence, status=earlier), evidence)
    return Report(cluster.name, cluster.namespace, evidence, spec, warning)


def _fetch_local(target: Target) -> Report:
    """Only `pdcluster up` has the spec and the status, and its dashboard tells them."""
    answers = target.fleets()
    fleet, evidence, spec, warning = combine(answers.values()), Evidence(None, answers), None, None
    if port := fleet.dashboard_port:
        try:
            query = urlencode({"name": fleet.cluster})
            spec, status = _read(target.ask_dashboard(port, f"/api/local?{query}"))
            evidence = reconciled(Evidence(status, answers), Evidence(status, target.fleets()))
        except (TargetError, AttributeError, ValueError):
            warning = (
                f"the dashboard on port {port} does not answer, so only the coordinator was asked"
            )
    return Report(fleet.cluster, None, evidence, spec, warning)


def _read(resource: dict[str, Any]) -> tuple[PDClusterSpec | None, PDClusterStatus]:
    spec = None
    with suppress(ManifestError):  # The conditions report a spec that cannot be read.
        spec = parse_spec(resource.get("spec", {}))
    return spec, PDClusterStatus.model_validate(resource.get("status") or {})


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
    alike: dict[tuple[str, ...], list[str]] = {}
    for row in filter(lambda row: row.facts, found):
        alike.setdefault(row.facts, []).append(row.name)
    notes = [
        plain(
            f"{'All workers' if len(names) == len(found) else ', '.join(names)}: {'; '.join(facts)}"
        )
        for facts, names in alike.items()
    ]
    for row in found:
        if stage := row.stage:
            share = "" if stage.progress is None else f", {stage.progress:.0%}"
            notes.append(plain(f"{row.name}: {stage.text}{share}"))
        if row.note:
            notes.append(plain(f"{row.name}: {row.note.kind}: {row.note.text}"))
        for warning in row.warnings:
            notes.append(plain(f"{row.name}: {warning.reason}: {warning.message}", "yellow"))
        if row.view and row.view.blocks.quarantined:
            notes.append(plain(f"{row.name}: {row.view.blocks.quarantined} blocks quarantined"))
    return [Text(), *notes] if notes else []


def _tenants(tenants: list[TenantView]) -> list[RenderableType]:
    made = table("TENANT", "OPEN", "ENDED", "OVERLOADED", "TOKENS IN", "TOKENS OUT")
    for tenant in tenants:
        made.add_row(*map(plain, tenant.model_dump().values()))
    return [Text(), made] if tenants else []


def _state(state: str) -> Text:
    return plain(state, _STYLES.get(state, "yellow"))
