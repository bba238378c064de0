"""Chooses both pools' sizes from a forecast, and says why.

Invariants:
- A pool grows at once. It shrinks only to the most that it has needed in `scaleDownSeconds`, unless
  the other pool needs its GPUs sooner.
- A size follows from the offered load, never from latency, and a queue counts only once the ready
  workers carry that load. So workers that are starting, or cannot start, do not make it overshoot.
- With figures missing, or while it is catching up with a queue, a pool does not shrink. Under a
  backlog neither loses a ready worker, since each waiting request needs both.
- A size that a person set is never changed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import ceil

from pd_operator.api.names import ROLES, Role, other_role
from pd_operator.api.spec import Autoscaling, PDClusterSpec
from pd_operator.api.status import DecisionCause, PDClusterStatus, PoolDecision, WorkerState
from pd_operator.autoscale.forecast import Forecast, Sizes
from pd_operator.autoscale.memory import RecentNeeds

SHARE_TO_SHRINK = 0.1
"""A worker counts as spare only if the pool would cause this small a share of the allowed misses
without it. Otherwise a load at the edge of a size would make the pool flap."""
NOTABLE_WORKERS = 0.05
"""Work that takes less than this share of a worker is not named in a reason, and holds no size."""


def decision(size: int, cause: DecisionCause, reason: str) -> PoolDecision:
    return PoolDecision(
        desired_replicas=size, cause=cause, reason=f"{reason[0].upper()}{reason[1:]}."
    )


@dataclass(frozen=True, kw_only=True)
class Sizing:
    spec: PDClusterSpec
    targets: Autoscaling
    status: PDClusterStatus
    forecast: Forecast
    missing: str | None
    """Why the figures may show less than the whole load."""
    present: Sizes
    fixed: Mapping[Role, PoolDecision]
    """The pools whose size a person set."""
    needs: Mapping[Role, RecentNeeds]
    switches: bool
    """Whether the planner can move a running worker to the other pool."""
    may_rebalance: bool
    """Whether the last move of GPUs between the pools has had time to take effect."""
    now: float

    def decide(self) -> dict[Role, PoolDecision]:
        decisions = {role: self.fixed.get(role) or self._alone(role) for role in ROLES}
        if self.switches and not self.fixed and not self.missing:
            for role in ROLES:
                decisions[role] = self._give_spare_workers(role, decisions)
        return self._within_budget(decisions)

    def _range(self, role: Role) -> range:
        if fixed := self.fixed.get(role):
            return range(fixed.desired_replicas, fixed.desired_replicas + 1)
        return self.spec.size_range(role)

    def _bounded(self, role: Role, size: int) -> int:
        return min(max(size, self._range(role)[0]), self._range(role)[-1])

    def _needed(self, role: Role) -> int:
        return self.forecast.needed(role, most_prefill=self._range("prefill")[-1])

    def _figures(self, role: Role) -> str:
        pool, targets = self.forecast.pools[role], self.targets
        if pool is None:
            return self.missing or "no step of this pool has been timed yet"
        if not pool.busy_workers:
            return pool.figures
        lent = self.forecast.lent_by_decode(self._range("prefill")[-1]) if role == "decode" else 0
        prompts = f", and prompts take {lent:.1f} more" if lent >= NOTABLE_WORKERS else ""
        behind = self.forecast.catching_up.get(role, 0)
        queue = f", and its queue takes {behind:.1f} more" if behind >= NOTABLE_WORKERS else ""
        target = (
            f"a first token within {targets.time_to_first_token_seconds:g} s"
            if role == "prefill"
            else f"{targets.inter_token_seconds:g} s between tokens"
        )
        calm = replace(self.forecast, pools={**self.forecast.pools, role: replace(pool, bursts=())})
        needed, without = self._needed(role), calm.needed(role, self._range("prefill")[-1])
        bursts = f", or {without} but for the bursts that recur" if without < needed else ""
        return f"{pool.figures}{prompts}{queue}; {target} needs {needed}{bursts}"

    def _held_by_queue(self, role: Role) -> int:
        if self.forecast.catching_up.get(role, 0) >= NOTABLE_WORKERS:
            return self.present[role]
        return self.status.pool(role).ready_replicas if self.forecast.has_backlog else 0

    def _alone(self, role: Role) -> PoolDecision:
        """The size that the pool would have if there were no other."""
        pool, figures = self.forecast.pools[role], self._figures(role)
        present, needed = self._bounded(role, self.present[role]), self._needed(role)
        wanted = self._bounded(role, needed)
        if pool is None or (self.missing and wanted <= present):
            self.needs[role].add(present, self.now)
            why = self.missing or figures
            return decision(present, "NoFigures", f"{why}, so the pool stays at {present}")
        if pool.unreachable:
            wanted = min(wanted, present)
        safe = self.forecast.needed(role, self._range("prefill")[-1], SHARE_TO_SHRINK)
        held = min(present, self._held_by_queue(role))
        kept = max(wanted, held, min(safe, present, wanted + 1))
        self.needs[role].add(kept, self.now)
        delay = self.targets.scale_down_seconds
        size = max(wanted, min(present, self.needs[role].peak(since=self.now - delay)))
        if pool.unreachable:
            reason = f"no size meets the target, so the pool does not grow: {pool.unreachable}"
            return decision(size, "TargetUnreachable", reason)
        if size == kept > wanted:
            why = "while requests wait" if held == size else "so narrowly that"
            return decision(size, "Load", f"{figures}, but {why} it keeps {size}")
        if size > wanted:
            reason = f"{figures}, but it keeps {size} until a worker has been spare for {delay:g} s"
            return decision(size, "ScaleDownDelay", reason)
        if needed > size:
            return decision(size, "MaxReplicas", f"{figures}, but maxReplicas is {size}")
        if needed < size:
            return decision(size, "MinReplicas", f"{figures}, but minReplicas is {size}")
        return decision(size, "Load", figures)

    def _give_spare_workers(
        self, role: Role, decisions: Mapping[Role, PoolDecision]
    ) -> PoolDecision:
        """Gives up workers that await their scale-down, if the other pool lacks ready ones.

        The planner then moves them, which is much quicker than starting new ones.
        """
        ours, peer = decisions[role], other_role(role)
        if ours.cause != "ScaleDownDelay" or decisions[peer].cause == "ScaleDownDelay":
            return ours
        ready = min(ours.desired_replicas, self.status.pool(role).ready_replicas)
        spare = ready - self._bounded(role, self._needed(role))
        # A worker that is being moved is not ready for a moment, but is no longer lacking.
        loaded = sum(
            worker.ready or worker.state is WorkerState.JOINING
            for worker in self.status.pool(peer).workers
        )
        moved = min(spare, decisions[peer].desired_replicas - loaded)
        if moved <= 0:
            return ours
        reason = f"{self._figures(role)}, so the {peer} pool gets {moved} of its workers"
        return decision(ready - moved, "Rebalanced", reason)

    def _ranks(self, sizes: Sizes) -> int:
        return sum(size * self.spec.pool(role).ranks for role, size in sizes.items())

    def _within_budget(self, decisions: dict[Role, PoolDecision]) -> dict[Role, PoolDecision]:
        budget = self.targets.max_ranks
        wanted = {role: decisions[role].desired_replicas for role in ROLES}
        if budget is None or self._ranks(wanted) <= budget:
            return decisions
        sizes = self._divide(wanted, budget)
        for role in ROLES:
            if sizes[role] < wanted[role]:
                split = f"{sizes['prefill']} prefill and {sizes['decode']} decode workers"
                reason = (
                    f"{self._figures(role)}; maxRanks is {budget}, and is best spent on {split}"
                )
                decisions[role] = decision(sizes[role], "MaxRanks", reason)
        return decisions

    def _divide(self, wanted: Sizes, budget: int) -> Sizes:
        least = {role: self._range(role)[0] for role in ROLES}
        kept = {role: min(self._bounded(role, self.present[role]), wanted[role]) for role in ROLES}
        if self._ranks(kept) <= budget:
            for role in ROLES:
                if self.missing or not self.may_rebalance or self.forecast.pools[role] is None:
                    least[role] = kept[role]
                elif not self.switches:
                    # The GPUs serve nothing while a worker starts on them, so few move at a time.
                    one_peer = self.spec.pool(other_role(role)).ranks / self.spec.pool(role).ranks
                    least[role] = max(least[role], kept[role] - ceil(one_peer))
        options: list[Sizes] = []
        for prefill in range(least["prefill"], wanted["prefill"] + 1):
            left = budget - prefill * self.spec.prefill.ranks
            decode = min(left // self.spec.decode.ranks, wanted["decode"])
            if decode >= least["decode"]:
                options.append({"prefill": prefill, "decode": decode})
        # There is no option if a person has scaled one PDPool beyond the budget.
        return self.forecast.divide(options, kept) if options else least
