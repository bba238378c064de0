"""The autoscaler's targets and decisions, as the dashboard and the CLI show them."""

from pd_admin.document import Document
from pd_operator.api.names import ROLES, Role
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus, PoolDecision


class AutoscalingSummary(Document):
    headline: str
    """The attainment against the target, in one sentence."""
    missing_target: bool
    applied: bool
    """Whether the pools get these sizes. If not, they are only recommended."""
    pools: dict[Role, PoolDecision]


def summarize(spec: PDClusterSpec | None, status: PDClusterStatus) -> AutoscalingSummary | None:
    targets, decided = spec.autoscaling if spec else None, status.autoscaling
    if targets is None or decided is None:
        return None
    latencies = (
        f"a first token within {targets.time_to_first_token_seconds:g} s "
        f"and {targets.inter_token_seconds:g} s between tokens"
    )
    target = f"{100 * targets.attainment:g}%"
    if decided.attainment is None:
        headline = f"No request has ended lately; {target} should get {latencies}."
    else:
        attained = f"{100 * decided.attainment:g}%"
        headline = f"{attained} of recent requests got {latencies}; the target is {target}."
    return AutoscalingSummary(
        headline=headline,
        missing_target=decided.attainment is not None and decided.attainment < targets.attainment,
        applied=targets.mode == "Apply",
        pools={role: decided.pool(role) for role in ROLES},
    )
