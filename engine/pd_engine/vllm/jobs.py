"""A sequence as vLLM sees it, and the calls that the adapter's core asks its shell to make."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pd_engine.leader.sequence import Sequence
from pd_engine.protocol.sampling import Sample
from pd_engine.vllm.wire import Body


class Post(NamedTuple):
    """Ends with exactly one call of `ended`, unless it is hung up on."""

    number: int
    body: Body
    top_logprobs: int | None = None


class HangUp(NamedTuple):
    number: int


class Notify(NamedTuple):
    """Its answer does not matter."""

    path: str
    body: Body


Call = Post | HangUp | Notify


@dataclass(slots=True, eq=False)
class Job:
    sequence: Sequence
    number: int
    submitted_at: float
    """For an import, the export's lease cannot have begun before this."""
    posted_at: float | None = None
    heard_at: float | None = None
    """When vLLM last gave a token for it."""
    deadline: float = float("inf")
    """When an export may have been freed, or by when an import must have its first token."""
    held_until: float = 0
    """Until when an import's export is sure to be held, by decode's own clock."""
    ticket: bytes = b""
    owes_transfer_ended: bool = False
    is_private: bool = False
    """It has a cache salt of its own, so no other request can find what it reads."""
    is_aborted: bool = False
    has_ended: bool = False
    """vLLM's answer is complete."""
    replay: list[int] = field(default_factory=list)
    """Tokens that the client has already, and that vLLM has yet to generate again."""
    held: list[Sample] = field(default_factory=list)
    """Tokens that wait for the commit."""
