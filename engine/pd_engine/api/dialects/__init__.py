"""The APIs that clients speak. Only this package knows what their JSON looks like.

To add one, write a module that defines a `Dialect` (see interface.py), and list it here.
"""

from typing import Any

from pd_engine.api.dialects import chat, completions, messages, openai, responses
from pd_engine.api.dialects.interface import Dialect
from pd_engine.api.errors import ErrorEncoder

DIALECTS: dict[str, Dialect[Any]] = {
    "/v1/completions": completions.DIALECT,
    "/v1/chat/completions": chat.DIALECT,
    "/v1/responses": responses.DIALECT,
    "/v1/messages": messages.DIALECT,
}

ERROR_TYPE = openai.ErrorAnswer


def error_encoder(path: str) -> ErrorEncoder:
    """A dialect's errors hold on its own path and below. Everywhere else they are OpenAI's."""
    for own, dialect in DIALECTS.items():
        if path == own or path.startswith(own + "/"):
            return dialect.encode_error
    return openai.encode_error
