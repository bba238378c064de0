"""Remembers the spec before the present one, so that a rollout can be undone."""

import json
from typing import Any

from pd_operator.api.names import ROLES
from pd_operator.api.spec import Model, PDClusterSpec
from pd_operator.api.status import PDClusterStatus, SpecHistory
from pd_operator.plan.blueprint import Blueprint, model_source
from pd_operator.plan.observed import Observed

_NOT_ROLLED_OUT = (
    *((role, field) for role in ROLES for field in ("replicas", "rollout")),
    ("coordinator", "replicas"),
    ("rollout", "paused"),
    ("rollout", "progressDeadlineSeconds"),
    ("roleSwitching",),
    ("autoscaling",),
)
"""These fields restart nothing, and an undo leaves them as they are."""


def record(spec: PDClusterSpec, observed: Observed, is_complete: bool) -> SpecHistory:
    history = observed.status.history
    if history is None or history.generation != observed.generation:
        commit = observed.status.model_revision
        history = _with_spec(history, _rolled_out(spec), observed.generation, commit)
    if is_complete and not history.complete:
        return history.model_copy(update={"complete": True})
    return history


def undone(live: dict[str, Any], earlier: str) -> dict[str, Any]:
    """The spec that a history recorded, with the sizes and policies of the `live` one."""
    spec: dict[str, Any] = json.loads(earlier)
    for *sections, field in _NOT_ROLLED_OUT:
        holder = live.get(sections[0], {}) if sections else live
        if field in holder:
            (spec.setdefault(sections[0], {}) if sections else spec)[field] = holder[field]
    return spec


def earlier_than(spec: PDClusterSpec, history: SpecHistory | None) -> str | None:
    """It is right even if the operator has not yet seen `spec`."""
    return _with_spec(history, _rolled_out(spec), 0, None).previous


def forgotten_commit(earlier: str, status: PDClusterStatus) -> str | None:
    """The commit that an earlier spec served, unless the status would still pin it to that.

    Without it, going back would load whatever the Hub has now.
    """
    if status.history is None or earlier != status.history.previous:
        return None
    stable = (Blueprint.loads(status.pool(role).stable_blueprint) for role in ROLES)
    pinned = {status.model_source, *(model_source(each.model) for each in stable if each)}
    is_pinned = model_source(Model.model_validate(json.loads(earlier)["model"])) in pinned
    return None if is_pinned else status.history.previous_model_revision


def _with_spec(
    history: SpecHistory | None, current: str, generation: int, commit: str | None
) -> SpecHistory:
    """`commit` is that of the spec which `current` replaces."""
    if history is None:
        return SpecHistory(generation=generation, current=current)
    if current == history.current:
        return history.model_copy(update={"generation": generation})
    goes_back = current == history.previous
    if history.previous_complete and not history.complete and not goes_back:
        return history.model_copy(update={"generation": generation, "current": current})
    return SpecHistory(
        generation=generation,
        current=current,
        complete=goes_back and history.previous_complete,
        previous=history.current,
        previous_complete=history.complete,
        previous_model_revision=commit,
    )


def _rolled_out(spec: PDClusterSpec) -> str:
    fields = spec.model_dump(mode="json", exclude_defaults=True)
    for *sections, field in _NOT_ROLLED_OUT:
        (fields.get(sections[0], {}) if sections else fields).pop(field, None)
    return json.dumps({name: value for name, value in fields.items() if value}, sort_keys=True)
