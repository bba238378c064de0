"""The APIs that clients speak. Only this package knows what their JSON looks like.

To add one, write a module that defines a `Dialect` (see interface.py), and list it here.
"""

from typing import Any

from pd_engine.api.dialects import chat, completions, openai
from pd_engine.api.dialects.interface import Dialect

DIALECTS: dict[str, Dialect[Any]] = {
    "/v1/completions": completions.DIALECT,
    "/v1/chat/completions": chat.DIALECT,
}

# Every other route, and a request that matches none, reports errors as OpenAI's API does.
ERROR_TYPE = openai.ErrorAnswer
encode_error = openai.encode_error
