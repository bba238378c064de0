"""Makes requests from a seed, so that two servers, or two runs, get exactly the same ones."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

Body = Mapping[str, Any]

ORDINARY_TOKENS = range(300, 500)
"""Ids that every vocabulary has, and that few keep for special tokens or single bytes."""

_WORDS = (
    *("air", "book", "city", "door", "end", "field", "game", "house", "idea", "job", "king"),
    *("light", "man", "night", "oil", "part", "question", "river", "stone", "time", "use"),
    *("voice", "water", "year", "old", "new", "small", "green", "the", "and", "of", "with"),
)


class Form(StrEnum):
    TOKENS = "tokens"
    """Token ids to /v1/completions: lengths are exact."""
    TEXT = "text"
    """Common words to /v1/completions, about one token each."""
    CHAT = "chat"
    """The same words as one user message."""


@dataclass(frozen=True)
class Workload:
    prompt_tokens: range
    output_tokens: range
    prefix_tokens: int = 0
    """Every prompt starts with the same tokens, this many of them, before its own."""
    form: Form = Form.TOKENS
    ignore_eos: bool = True

    def requests(self, seed: object) -> Iterator[Body]:
        """An endless series of greedy requests."""
        rng = random.Random(str(seed))
        prefix = rng.choices(ORDINARY_TOKENS, k=self.prefix_tokens)
        while True:
            prompt = prefix + rng.choices(ORDINARY_TOKENS, k=rng.choice(self.prompt_tokens))
            body = self._prompt_fields(prompt)
            body |= {"max_tokens": rng.choice(self.output_tokens), "temperature": 0}
            yield body | {"ignore_eos": True} if self.ignore_eos else body

    def _prompt_fields(self, prompt: list[int]) -> dict[str, Any]:
        if self.form is Form.TOKENS:
            return {"prompt": prompt}
        text = " ".join(_WORDS[token % len(_WORDS)] for token in prompt)
        if self.form is Form.TEXT:
            return {"prompt": text}
        return {"messages": [{"role": "user", "content": text}]}


def exactly(tokens: int) -> range:
    return range(tokens, tokens + 1)
