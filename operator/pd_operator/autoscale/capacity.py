"""Predicts the share of requests that a pool of some size would make miss their target.

Prefill is a queue: a prompt is late if it waits longer than the target leaves after its own
computation. Decode is a batch: a request is slow, or must wait, if more sequences are running than
the workers can step within the target.

Each pool has a formula for the misses that noise causes, and replays the bursts that have recurred.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, exp, sqrt
from statistics import NormalDist

from pd_admin.load import PoolLoad
from pd_operator.autoscale.demand import Demand
from pd_operator.autoscale.step_model import StepModel, fit
from pd_operator.autoscale.trend import BLOCK_SECONDS

USABLE = 0.95
"""The share of a worker that is counted on. The rest covers uneven routing and errors of the fit."""
ADAPTIVE_SHORT_TOKENS = 32
"""With `Adaptive`, the coordinator has decode compute a prompt of up to this many tokens."""
_SMALL_BATCH = 4
_IDLE = "there are no requests"


@dataclass(frozen=True)
class Prediction:
    """A pool with nothing to do, and the base of the two real predictions."""

    busy_workers: float = 0
    """How many workers the load would keep fully busy."""
    figures: str = _IDLE
    """The start of a reason."""
    unreachable: str | None = None
    """Why no size meets the target, if none does."""
    bursts: Sequence[float] = ()
    """As in `Rate`, with multiples of `busy_workers`."""

    def misses(self, workers: float) -> float:
        """The share of requests that miss the target only because the pool is not larger."""
        return 0


@dataclass(frozen=True, kw_only=True)
class PrefillPrediction(Prediction):
    left_to_decode: float
    """The workers' worth of short prompts that `Adaptive` gives to decode."""
    variance: float
    """Of the worker-seconds of work that arrive in one second."""
    slacks: list[tuple[float, float]]
    """Pairs of how long a prompt can afford to wait and the share of such prompts."""

    def misses(self, workers: float) -> float:
        usable = workers * USABLE
        if not self.busy_workers:
            return 0
        if usable <= self.busy_workers:
            return 1
        # The heavy-traffic approximation for a queue with several servers: a prompt waits with
        # Sakasegawa's probability, and its wait is then exponential.
        utilization = self.busy_workers / usable
        waits: float = utilization ** (sqrt(2 * (workers + 1)) - 1)
        decay = 2 * self.busy_workers * (usable - self.busy_workers) / self.variance
        by_chance = waits * sum(share * exp(-decay * slack) for slack, share in self.slacks)

        def backlog(before: float, multiple: float) -> float:
            return max(before + (multiple * self.busy_workers - usable) * BLOCK_SECONDS, 0)

        most = usable * sum(slack * share for slack, share in self.slacks)
        return max(by_chance, _misses_in(self.bursts, backlog, 0, most))


@dataclass(frozen=True, kw_only=True)
class DecodePrediction(Prediction):
    batch: float
    """The most sequences that one worker can run within the target."""
    dispersion: float
    seconds: float
    """How long a request decodes for, in a full batch."""
    fixed_share: float
    """The share of a full batch's step that the smallest batch takes too."""
    may_wait: float
    """How many requests can wait for a place in a batch, and still meet their targets."""

    def misses(self, workers: float) -> float:
        running = self.busy_workers * self.batch
        if not running:
            return 0
        places = workers * USABLE * self.batch
        if places <= running:
            return 1
        most = places + self.may_wait
        by_chance = 1 - NormalDist(running, sqrt(running * self.dispersion)).cdf(most)

        def after(before: float, multiple: float, meanwhile: float) -> float:
            # Against a full batch, a smaller one steps faster, and a larger one has to wait.
            fill = max(meanwhile, 1) / places
            stay = max(fill, self.fixed_share + (1 - self.fixed_share) * fill)
            settled, seconds = multiple * running * stay, max(self.seconds, 1) * stay
            return settled + (before - settled) * exp(-BLOCK_SECONDS / seconds)

        def present(before: float, multiple: float) -> float:
            return after(before, multiple, (before + after(before, multiple, before)) / 2)

        return max(by_chance, _misses_in(self.bursts, present, running / 2, most))


def _misses_in(
    bursts: Sequence[float], after: Callable[[float, float], float], held: float, most: float
) -> float:
    """The share of the load that comes while a pool holds more work than `most`.

    `after` gives what it holds after a block, from what it `held` before and the block's multiple.
    """
    late = 0.0
    for multiple in bursts:
        before, held = held, after(held, multiple)
        low, high = min(before, held), max(before, held)
        if high > most:
            late += multiple * (1 if low >= most else (high - most) / (high - low))
    return late / sum(bursts) if late else 0


def predict_prefill(
    demand: Demand, pool: PoolLoad, stages: int, target: float, allowed: float, adaptive: bool
) -> Prediction | None:
    """`allowed` is the share of requests that may miss. It is None if no prompt has been timed."""
    if not demand.prompts:
        return Prediction()
    model = fit([step for step in pool.steps if step.prompts])
    if model is None:
        return None
    work = short_work = mean_tokens = too_long = 0.0
    slacks, shortest_late = [], ""
    for tokens, share in sorted(demand.prompts):
        steps = ceil(tokens / max(pool.max_batch_tokens, 1))
        seconds = model.seconds(tokens, tokens * (demand.cached_tokens + tokens / 2), steps)
        # A step's time is that of one stage, and the chunks of a prompt overlap in the pipeline.
        alone = seconds * (steps + stages - 1) / steps
        mean_tokens += tokens * share
        if adaptive and tokens <= ADAPTIVE_SHORT_TOKENS:
            short_work += seconds * share
        else:
            work += seconds * share
        if alone < target:
            slacks.append((target - alone, share))
        else:
            too_long += share
            shortest_late = shortest_late or f"{tokens:,.0f} tokens take {alone:.3g} s"
    rate, per_token = demand.prompt_tokens, work / mean_tokens
    unreachable = (
        f"{too_long:.0%} of the prompts take longer than {target:g} s on an idle worker "
        f"({shortest_late})"
    )
    return PrefillPrediction(
        busy_workers=rate.mean * per_token,
        figures=f"{demand.requests.mean:.3g} requests/s bring {rate.mean:,.0f} prompt tokens/s, "
        f"which keep {rate.mean * per_token:.2f} workers busy",
        unreachable=unreachable if too_long > allowed else None,
        left_to_decode=rate.mean * short_work / mean_tokens,
        variance=rate.mean * rate.dispersion * per_token**2,
        slacks=slacks,
        bursts=rate.bursts,
    )


def predict_decode(
    demand: Demand, pool: PoolLoad, stages: int, target: float, patience: float
) -> Prediction | None:
    """`patience` is how long a request may wait for a place. It is None if no step has been timed."""
    decoded = max(demand.answer_tokens - 1, 0)  # Prefill makes the first token.
    if not decoded and not demand.running_tokens:
        return Prediction(figures="no answer has more than one token" if demand.prompts else _IDLE)
    steps = [step for step in pool.steps if not step.prompts]
    model, context = fit(steps), max(demand.context_tokens, 1)
    if model is None:
        return None
    smallest = min(steps, key=lambda step: step.tokens)
    if stages * model.seconds(1, context) >= target and smallest.tokens >= _SMALL_BATCH:
        # Only large batches were timed, and they do not show that a small one would be too slow.
        model = StepModel(0, smallest.seconds / smallest.tokens, 0)
    alone = stages * model.seconds(1, context)

    # A pipeline divides the batch among its stages, and a token passes through every stage.
    fixed, each = stages * model.fixed, model.seconds(1, context, steps=0)
    batch = min(pool.max_sequences, pool.kv_cache_tokens / context)
    if alone < target < fixed + each * batch:
        # A worker would admit more than this, so nobody waits, and all of them become too slow.
        batch, patience = (target - fixed) / each, 0
    batch = max(batch, 1)
    tokens, askers = demand.requests.mean * decoded, f"{demand.requests.mean:.3g} requests/s"
    if demand.running_tokens > tokens:
        tokens, askers = demand.running_tokens, "the running answers"
    busy_workers = tokens * (fixed + each * batch) / batch
    unreachable = f"a step for one request alone takes {alone:.3g} s, against {target:g} s"
    return DecodePrediction(
        busy_workers=busy_workers,
        figures=f"{askers} ask for {tokens:,.0f} tokens/s, "
        f"which fill {busy_workers:.2f} workers with {batch:.0f} sequences each",
        unreachable=unreachable if alone >= target else None,
        batch=batch,
        dispersion=demand.requests.dispersion,
        seconds=decoded * (fixed + each * batch),
        fixed_share=fixed / (fixed + each * batch),
        may_wait=demand.requests.mean * patience,
        bursts=demand.requests.bursts,
    )
