"""What the API asks the coordinator to generate, in token ids, and how that can end."""

from dataclasses import dataclass, field
from typing import Literal

from pd_engine.protocol.errors import Failure
from pd_engine.protocol.sampling import FinishReason, Sampling, SequenceData
from pd_engine.protocol.tenant import Caller


@dataclass(slots=True, eq=False)
class EngineRequest:
    """One choice of a client's request: a request with `n=3` becomes three of these.

    The API creates it and submits it once. From then on only the coordinator changes it.
    """

    request_id: str
    index: int
    """Which choice of the client's request this is."""
    fingerprint: str
    """Identifies the model whose tokenizer made `prompt`. Only its workers may serve the request."""
    prompt: list[int]
    sampling: Sampling
    cache_salt: str = ""
    caller: Caller = field(default_factory=Caller)

    generated: list[int] = field(init=False, default_factory=list)
    """The tokens delivered so far. A later attempt resumes after them."""
    cached_tokens: int = field(init=False, default=0)
    """How much of the prompt a prefix cache already held."""
    prefixes: list[int] = field(init=False, default_factory=list)
    """The short hashes of the prompt's blocks, for cache-aware routing."""
    arrival: int = field(init=False, default=0)
    """Counts up in the order in which requests reach the coordinator."""
    queued_at: float = field(init=False, default=0)
    """When its current wait began. The wait is limited to `queueSeconds`."""
    attempt: int | None = field(init=False, default=None)
    """The id of its current attempt, or None while it is queued."""
    revision: str = field(init=False, default="")
    """Of the worker that generates it, or was last chosen to."""
    retries: int = field(init=False, default=0)
    first_failure: Failure | None = field(init=False, default=None)
    """The error that the client will see if the retries fail too."""

    @property
    def key(self) -> tuple[str, int]:
        return self.request_id, self.index

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.sampling.max_tokens

    def current_data(self) -> SequenceData:
        """Everything that a worker needs to continue the request from here."""
        return SequenceData(self.prompt, list(self.generated), self.sampling, self.cache_salt)


Ending = FinishReason | Failure | Literal["superseded"]
"""`superseded` means that a rollout removed the last worker with the request's fingerprint. It comes
only before the first token, and the API should tokenize the request again for the new model."""
