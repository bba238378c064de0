"""Builds the JSON responses that the dashboard's JavaScript reads."""

from dataclasses import asdict
from typing import Any

from pydantic.alias_generators import to_camel

from pd_admin.fleet import FleetView
from pd_admin.timeline import TimelineView
from pd_operator.api.names import ROLES, Role
from pd_operator.dashboard.bottleneck import Bottleneck, PoolLoad, find_bottleneck
from pd_operator.dashboard.history import Point
from pd_operator.dashboard.registry import ClusterRecord
from pd_operator.plan.fleet import combine
from pd_operator.presentation.autoscaling import summarize
from pd_operator.presentation.overview import health, rows
from pd_operator.presentation.timeline import steps_of

_POINT_KEYS = [to_camel(name) for name in Point._fields]
_POOL_KEYS = {"desired_replicas", "replicas", "ready_replicas", "updated_replicas", "revision"}


def summary(cluster: ClusterRecord) -> dict[str, Any]:
    fleet = combine(cluster.fleets.values())
    latest = _latest(cluster)
    bottleneck = _bottleneck(cluster, fleet, latest)
    autoscaling = summarize(cluster.spec, cluster.status)
    return {
        "namespace": cluster.namespace,
        "name": cluster.name,
        "model": cluster.spec.model.name if cluster.spec else None,
        "health": health(cluster.status).to_json(),
        "bottleneck": asdict(bottleneck) if bottleneck else None,
        "autoscaling": autoscaling.to_json() if autoscaling else None,
        "requestRate": latest.requests if latest else None,
        "pools": {role: cluster.status.pool(role).model_dump(include=_POOL_KEYS) for role in ROLES},
    }


def detail(cluster: ClusterRecord, since: float) -> dict[str, Any]:
    """Describes one cluster. It sends only the points after `since`, since the page has the rest."""
    fleet = combine(cluster.fleets.values())
    document = summary(cluster)
    for role in ROLES:
        document["pools"][role] |= _pool(cluster, role, fleet)
    return document | {
        "endpoint": cluster.status.endpoint,
        "transport": cluster.status.kv_transport,
        "paused": bool(cluster.spec and cluster.spec.rollout.paused),
        "heardAt": cluster.heard_at,
        "askedAt": cluster.asked_at,
        "coordinators": [
            {
                "name": name,
                "answer": answer.model_dump(exclude={"pid", "load", "workers"}) if answer else None,
            }
            for name, answer in sorted(cluster.fleets.items())
        ],
        "events": [asdict(event) for event in cluster.events],
        "points": [_point(point) for point in cluster.history.points if point.at > since],
    }


def request(timeline: TimelineView) -> dict[str, Any]:
    steps = [step.model_dump() for step in steps_of(timeline)]
    return timeline.model_dump(exclude={"events"}) | {"steps": steps}


def _point(point: Point) -> dict[str, Any]:
    autoscaling = point.autoscaling._asdict() if point.autoscaling else None
    return dict(zip(_POINT_KEYS, point, strict=True)) | {"autoscaling": autoscaling}


def _pool(cluster: ClusterRecord, role: Role, fleet: FleetView) -> dict[str, Any]:
    spec = cluster.spec.pool(role) if cluster.spec else None
    return {
        "device": cluster.status.pool(role).device,
        "tensorParallel": spec.tensor_parallel if spec else None,
        "pipelineParallel": spec.pipeline_parallel if spec else None,
        "waiting": getattr(fleet.waiting, role),
        "workers": [row.to_json() for row in rows(role, cluster.status, fleet)],
    }


def _latest(cluster: ClusterRecord) -> Point | None:
    """Returns the newest point, or None if the last scrape produced no point."""
    points = cluster.history.points
    current = points and any(cluster.fleets.values()) and points[-1].at == cluster.heard_at
    return points[-1] if current else None


def _bottleneck(cluster: ClusterRecord, fleet: FleetView, point: Point | None) -> Bottleneck | None:
    """Returns None until the coordinators have been scraped often enough to tell."""
    if not any(cluster.fleets.values()):
        silent = Bottleneck("down", None, "No coordinator answers the operator.")
        return silent if cluster.fleets else None
    prefill, decode = (
        sum(view.role == role and view.state == "Ready" for view in fleet.workers) for role in ROLES
    )
    if fleet.asleep:
        return _asleep(cluster)
    if not fleet.can_serve:
        return find_bottleneck(PoolLoad(prefill), PoolLoad(decode), can_serve=False)
    if point is None:
        return None
    return find_bottleneck(
        PoolLoad(
            prefill, point.prefill_utilization, point.prefill_waiting, point.before_first_token
        ),
        PoolLoad(decode, point.decode_utilization, point.decode_waiting, point.after_first_token),
        can_serve=True,
    )


def _asleep(cluster: ClusterRecord) -> Bottleneck:
    if health(cluster.status).state == "Asleep":
        return Bottleneck(
            "ok", None, "The fleet is asleep, and the next request starts its workers."
        )
    return Bottleneck("limited", None, "Requests wait until the workers have started.")
