"""What the API asks of the coordinator, and how that ends. Both sides of it are tokens."""

from dataclasses import dataclass
from typing import Literal

from pd_engine.protocol.errors import Failure
from pd_engine.protocol.sampling import FinishReason, Sampling


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One choice of one request."""

    request_id: str
    index: int
    """Tells apart the orders of one request."""
    fingerprint: str
    """Of the model whose tokenizer made `prompt`. Only such workers may serve it."""
    prompt: list[int]
    sampling: Sampling
    cache_salt: str = ""

    @property
    def key(self) -> tuple[str, int]:
        return self.request_id, self.index


Ending = FinishReason | Failure | Literal["superseded"]
"""`superseded` comes only before an order's first token: a rollout has taken the last worker of its
fingerprint, and the request should be tokenized again for the model that is served now."""
