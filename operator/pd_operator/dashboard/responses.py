"""Builds the JSON responses that the dashboard's JavaScript reads."""

from dataclasses import asdict
from typing import Any

from pydantic.alias_generators import to_camel

from pd_admin.fleet import FleetView
from pd_admin.phases import spans_of, totals
from pd_admin.timeline import TimelineView
from pd_operator.api.names import ROLES, Role
from pd_operator.dashboard.bottleneck import Bottleneck, PoolLoad, find_bottleneck
from pd_operator.dashboard.history import Point
from pd_operator.dashboard.registry import ClusterRecord
from pd_operator.presentation.autoscaling import summarize
from pd_operator.presentation.health import Evidence, health
from pd_operator.presentation.overview import models, rows

_POINT_KEYS = [to_camel(name) for name in Point._fields]
_POOL_KEYS = {"desired_replicas", "replicas", "updated_replicas", "revision"}
_SERVING = "Ready", "Progressing", "Degraded"


def summary(cluster: ClusterRecord, now: float) -> dict[str, Any]:
    return _summary(cluster, cluster.evidence(now))


def detail(cluster: ClusterRecord, now: float, since: float) -> dict[str, Any]:
    """Describes one cluster. It sends only the points after `since`, since the page has the rest."""
    evidence = cluster.evidence(now)
    document = _summary(cluster, evidence)
    for role in ROLES:
        document["pools"][role] |= _pool(cluster, role, evidence)
    return document | {
        "endpoint": cluster.status.endpoint,
        "transport": cluster.status.kv_transport,
        "paused": bool(cluster.spec and cluster.spec.rollout.paused),
        "heardAt": cluster.heard_at,
        "coordinators": [
            _coordinator(name, answer, evidence)
            for name, answer in sorted((evidence.answers or {}).items())
        ],
        "tenants": [tenant.to_json() for tenant in evidence.fleet.tenants],
        "events": [asdict(event) for event in cluster.events],
        "points": [_point(point) for point in cluster.history.points if point.at > since],
    }


def request(timeline: TimelineView) -> dict[str, Any]:
    spans = spans_of(timeline)
    shown = [asdict(span) | {"error": span.error} for span in spans]
    return timeline.model_dump(exclude={"events"}) | {"spans": shown, "totals": totals(spans)}


def _summary(cluster: ClusterRecord, evidence: Evidence) -> dict[str, Any]:
    verdict, latest = health(evidence), _latest(cluster, evidence)
    bottleneck = (
        _bottleneck(evidence.fleet, latest) if latest and verdict.state in _SERVING else None
    )
    autoscaling = summarize(cluster.spec, cluster.status)
    model, next_model = models(cluster.spec, cluster.status)
    return {
        "namespace": cluster.namespace,
        "name": cluster.name,
        "model": model,
        "nextModel": next_model,
        "health": verdict.to_json(),
        "evidenceSeconds": None if evidence.answers is None else evidence.age_seconds,
        "bottleneck": asdict(bottleneck) if bottleneck else None,
        "autoscaling": autoscaling.to_json() if autoscaling else None,
        "requestRate": latest.requests if latest else None,
        "pools": {
            role: cluster.status.pool(role).model_dump(include=_POOL_KEYS)
            | {"readyReplicas": _ready(evidence.fleet, role) if evidence.is_confirmed else None}
            for role in ROLES
        },
    }


def _coordinator(name: str, answer: FleetView | None, evidence: Evidence) -> dict[str, Any]:
    if not evidence.is_fresh:
        return {"name": name, "state": "Unknown", "answer": None}
    if answer is None:
        return {
            "name": name,
            "state": "Away" if name in evidence.passing else "Silent",
            "answer": None,
        }
    state = (
        "Draining"
        if answer.draining
        else "Ready"
        if answer.can_serve or answer.asleep
        else "Waiting"
    )
    return {
        "name": name,
        "state": state,
        "answer": answer.model_dump(include={"requests", "uptime_seconds"}),
    }


def _point(point: Point) -> dict[str, Any]:
    autoscaling = point.autoscaling._asdict() if point.autoscaling else None
    return dict(zip(_POINT_KEYS, point, strict=True)) | {"autoscaling": autoscaling}


def _pool(cluster: ClusterRecord, role: Role, evidence: Evidence) -> dict[str, Any]:
    spec = cluster.spec.pool(role) if cluster.spec else None
    return {
        "device": cluster.status.pool(role).device,
        "tensorParallel": spec.tensor_parallel if spec else None,
        "pipelineParallel": spec.pipeline_parallel if spec else None,
        "waiting": getattr(evidence.fleet.waiting, role),
        "workers": [row.to_json() for row in rows(role, evidence)],
    }


def _ready(fleet: FleetView, role: Role) -> int:
    return sum(view.role == role and view.state == "Ready" for view in fleet.workers)


def _latest(cluster: ClusterRecord, evidence: Evidence) -> Point | None:
    history = cluster.history
    return history.points[-1] if evidence.is_confirmed and history.is_current else None


def _bottleneck(fleet: FleetView, point: Point) -> Bottleneck:
    prefill = point.prefill_utilization, point.prefill_waiting, point.before_first_token
    decode = point.decode_utilization, point.decode_waiting, point.after_first_token
    return find_bottleneck(
        PoolLoad(_ready(fleet, "prefill"), *prefill),
        PoolLoad(_ready(fleet, "decode"), *decode),
        fleet.requests.active + fleet.requests.queued,
    )
