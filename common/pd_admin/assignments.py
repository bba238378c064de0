"""The body of `POST /admin/assignments`, by which the operator moves workers between the pools.

Whoever may read the metrics can reach the admin port, so the body is signed with the fleet's secret.
The signature is in the body because the API server's proxy drops the `Authorization` header. A body
that is sent again does nothing, since a worker follows only an assignment newer than its own.
"""

import hmac
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field

from pd_admin.document import Document

ASSIGNMENTS_PATH = "/admin/assignments"
MAX_ASSIGNMENTS = 2000
"""Two pools of the largest size."""


class Assignment(Document):
    incarnation: str = Field(pattern=r"^\S+$", max_length=64)
    number: int = Field(ge=1, lt=2**63)
    """It rises with each move of this worker, which starts with assignment 0."""
    role: Literal["prefill", "decode"]
    revision: str = Field(pattern=r"^\S*$", max_length=64)
    """What the new pool calls the revision that the worker runs."""


class SignedAssignments(Document):
    assignments: list[Assignment] = Field(max_length=MAX_ASSIGNMENTS)
    signature: str = Field(pattern="^[0-9a-f]{64}$")

    @classmethod
    def of(cls, assignments: Sequence[Assignment], secret: str) -> Self:
        return cls(assignments=list(assignments), signature=_signature(assignments, secret))

    def is_signed_with(self, secret: str) -> bool:
        """Nothing is signed with an empty secret, because anyone could do that."""
        expected = _signature(self.assignments, secret)
        return bool(secret) and hmac.compare_digest(self.signature, expected)


def _signature(assignments: Sequence[Assignment], secret: str) -> str:
    lines = (f"{a.incarnation} {a.number} {a.role} {a.revision}" for a in assignments)
    text = "\n".join([ASSIGNMENTS_PATH, *lines])
    return hmac.new(secret.encode(), text.encode(), "sha256").hexdigest()
