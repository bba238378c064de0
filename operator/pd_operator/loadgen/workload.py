"""Makes requests from a seed, so that two servers, or two runs, get exactly the same ones."""

import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

Body = Mapping[str, Any]

ORDINARY_TOKENS = range(300, 500)
"""Token ids that every vocabulary has, and that are seldom special tokens or single bytes."""

RECORDED_BLOCK_TOKENS = 512
"""How many tokens each of a recorded prompt's `blocks` stands for, as in Mooncake's traces."""

_WORDS = (
    *("air", "book", "city", "door", "end", "field", "game", "house", "idea", "job", "king"),
    *("light", "man", "night", "oil", "part", "question", "river", "stone", "time", "use"),
    *("voice", "water", "year", "old", "new", "small", "green", "the", "and", "of", "with"),
)


class Form(StrEnum):
    TOKENS = "tokens"
    """Sends token ids to /v1/completions, so prompt lengths are exact."""
    TEXT = "text"
    """Sends common words, of about one token each, to /v1/completions."""
    CHAT = "chat"
    """Sends the same words as one user message to /v1/chat/completions."""


class Recorded(NamedTuple):
    """One request of a trace."""

    seconds: float
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()
    """Prompts have the same tokens where they have the same ids here."""


@dataclass(frozen=True)
class Workload:
    prompt_tokens: range
    output_tokens: range
    prefix_tokens: int = 0
    """The length of a prefix that all prompts share, in addition to `prompt_tokens`."""
    form: Form = Form.TOKENS
    ignore_eos: bool = True

    def requests(self, seed: object) -> Iterator[Body]:
        """An endless series of greedy requests."""
        rng = random.Random(str(seed))
        prefix = rng.choices(ORDINARY_TOKENS, k=self.prefix_tokens)
        while True:
            prompt = prefix + rng.choices(ORDINARY_TOKENS, k=rng.choice(self.prompt_tokens))
            yield self._body(prompt, rng.choice(self.output_tokens))

    def replayed(self, trace: Iterable[Recorded], seed: object, scale: float = 1) -> Iterator[Body]:
        """Requests that have a trace's lengths, times `scale`, in place of the workload's own."""

        def scaled(tokens: int) -> int:
            return max(1, round(tokens * scale))

        rng, size = random.Random(str(seed)), scaled(RECORDED_BLOCK_TOKENS)
        for recorded in trace:
            length, prompt = scaled(recorded.prompt_tokens), []
            for block in recorded.blocks[: -(-length // size)]:
                prompt += random.Random(f"{seed} {block}").choices(ORDINARY_TOKENS, k=size)
            prompt += rng.choices(ORDINARY_TOKENS, k=max(0, length - len(prompt)))
            yield self._body(prompt[:length], scaled(recorded.output_tokens))

    def _body(self, prompt: list[int], output_tokens: int) -> Body:
        body = self._prompt_fields(prompt) | {"max_tokens": output_tokens, "temperature": 0}
        return body | {"ignore_eos": True} if self.ignore_eos else body

    def _prompt_fields(self, prompt: list[int]) -> dict[str, Any]:
        if self.form is Form.TOKENS:
            return {"prompt": prompt}
        text = " ".join(_WORDS[token % len(_WORDS)] for token in prompt)
        if self.form is Form.TEXT:
            return {"prompt": text}
        return {"messages": [{"role": "user", "content": text}]}


def exactly(tokens: int) -> range:
    return range(tokens, tokens + 1)
