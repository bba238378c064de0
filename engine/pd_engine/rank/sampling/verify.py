"""Verifies proposed tokens. Each is accepted exactly when it is the token that the model draws there.

The position after each proposal is sampled from a copy of the sequence's state that has taken the
proposals before it. The sequence goes on with the last copy that was right, so a rejected token has
touched no penalty and no grammar.
"""

from msgspec.structs import replace

from pd_engine.protocol.errors import Failure
from pd_engine.protocol.sampling import Sample


def verified(
    proposals: list[int], outcomes: list[Sample | Failure]
) -> tuple[list[Sample], Sample | Failure]:
    """Returns the accepted samples, and the outcome that follows them.

    A later position that failed is left to the next step, which fails there as it would have anyway.
    """
    accepted: list[Sample] = []
    for proposal, outcome, following in zip(proposals, outcomes, outcomes[1:], strict=False):
        if (
            isinstance(outcome, Failure)
            or outcome.token != proposal
            or isinstance(following, Failure)
        ):
            break
        accepted.append(replace(outcome, accepted=True))
    last = outcomes[len(accepted)]
    if isinstance(last, Sample):
        last = replace(last, rejected=len(proposals) - len(accepted))
    return accepted, last
