"""Reads the keys of `config.json` that the mixtures of experts have in common."""

from dataclasses import replace

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.expert_options import MAX_CHOSEN, MAX_EXPERTS, Routing


def read_routing(options: Options, *names: str) -> Routing:
    """A softmax over all experts. `names` are the family's keys for their number, the usual first."""
    name = next((name for name in names if options.fields.get(name) is not None), names[0])
    experts = _at_most(options, name, MAX_EXPERTS)
    for other in names:
        if options.positive(other, int, experts) != experts:
            raise options.refusal(other, f"contradicts {name} = {experts}")
    chosen = _at_most(options, "num_experts_per_tok", min(experts, MAX_CHOSEN))
    return Routing(experts=experts, chosen=chosen)


def with_groups(routing: Routing, options: Options, leaders: int) -> Routing:
    """Limits each token to `topk_group` of `n_group` groups, ranked by their `leaders` best experts."""
    groups = options.positive("n_group", int)
    size, uneven = divmod(routing.experts, groups)
    if uneven or size < leaders:
        reason = f"must divide the {routing.experts} experts into groups of {leaders} or more"
        raise options.refusal("n_group", f"is invalid: it {reason}")
    chosen_groups = _at_most(options, "topk_group", groups)
    if chosen_groups * size < routing.chosen:
        reason = f"is invalid: it leaves fewer than the {routing.chosen} experts that a token takes"
        raise options.refusal("topk_group", reason)
    if chosen_groups == groups:
        return routing
    return replace(routing, groups=groups, chosen_groups=chosen_groups, group_leaders=leaders)


def read_count(options: Options, name: str, default: int | None = None) -> int:
    count = options.get(name, int, default)
    if count < 0:
        raise options.refusal(name, "is invalid: it must be 0 or more")
    return count


def _at_most(options: Options, name: str, limit: int) -> int:
    count = options.positive(name, int)
    if count > limit:
        raise options.refusal(name, f"is invalid: it must be {limit} or fewer")
    return count
