"""OpenAI's `/v1/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Struct
from pydantic import Field, PlainValidator

from pd_engine.api.dialects import openai
from pd_engine.api.dialects.interface import Dialect
from pd_engine.api.dialects.long_arrays import long_array
from pd_engine.api.dialects.openai import Finish, GenerationBody, OpenAiEncoder, Usage, finite
from pd_engine.api.errors import invalid
from pd_engine.api.events import EndEvent, Event, StartEvent, TextEvent, TokenEvent, UsageEvent
from pd_engine.api.http import limits
from pd_engine.api.request import GenerationRequest, Prompt
from pd_engine.api.text.tokenizer import Detokenizer, Tokenizer
from pd_engine.protocol.sampling import Logprobs

_DEFAULT_MAX_TOKENS = 16


def _prompts(value: object) -> list[Prompt]:
    def is_prompt(item: object) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) == {int})

    batch: Any = [value] if is_prompt(value) else value
    if not (isinstance(batch, list) and batch and all(map(is_prompt, batch))):
        raise ValueError("should be a string, a list of token ids, or a list of either, not empty")
    return batch


class CompletionBody(GenerationBody):
    REFUSED = GenerationBody.REFUSED | {"prompt_embeds": (), "suffix": ("",)}

    prompt: Annotated[
        list[Prompt], PlainValidator(_prompts, json_schema_input_type=Prompt | list[Prompt])
    ] = Field(description="Text, token ids, or a batch of either.")
    max_tokens: int | None = Field(
        None, ge=0, description="If unset, 16, or what is left of the context. 0 needs `echo`."
    )
    logprobs: int | None = Field(
        None,
        ge=0,
        le=limits.TOP_LOGPROBS,
        description="Report each token's log-probability, and this many of the likeliest.",
    )
    echo: bool = Field(False, description="Begin the text, and any logprobs, with the prompt's.")
    add_special_tokens: bool = Field(
        True, description="Let the tokenizer add its own, such as BOS."
    )


def _to_request(body: CompletionBody) -> GenerationRequest:
    if body.max_tokens == 0 and not body.echo:
        raise invalid("max_tokens", "should be at least 1, unless echo is true")
    return openai.common_request(
        body,
        body.prompt,
        add_special_tokens=body.add_special_tokens,
        # A worker samples one token even to score a prompt. The encoder leaves that token out.
        max_tokens=1 if body.max_tokens == 0 else body.max_tokens,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
        echo=body.echo,
    )


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct, omit_defaults=True):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Finish | None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class Completion(Struct, omit_defaults=True, tag_field="object", tag="text_completion"):
    id: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[CompletionChoice]
    usage: Usage | None = None


class _Row(Struct, gc=False):
    token: int
    logprobs: Logprobs | None
    offset: int


class _CompletionEncoder(OpenAiEncoder):
    def __init__(
        self, body: CompletionBody, answer_id: str, model_name: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(body, answer_id, model_name, tokenizer)
        self._n = body.n
        self._with_logprobs = body.logprobs is not None
        self._prompt_only = body.max_tokens == 0
        self._echoes = [
            prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            for prompt in (body.prompt if body.echo else ())
        ]

    def _chunk(self, index: int, events: list[Event], usage: Usage | None) -> Completion:
        return Completion(*self._head, [self._choice(index, events)], usage)

    def _usage_chunk(self, usage: Usage) -> Completion:
        return Completion(*self._head, [], usage)

    def _whole(self, choices: list[list[Event]], usage: Usage) -> Completion:
        return Completion(*self._head, [self._choice(*each) for each in enumerate(choices)], usage)

    def _usage(self, usage: UsageEvent) -> Usage:
        if self._prompt_only:
            usage = UsageEvent(usage.prompt_tokens, usage.cached_tokens, generated_tokens=0)
        return super()._usage(usage)

    def _choice(self, index: int, events: list[Event]) -> CompletionChoice:
        """Lays out some of a choice's events for a chunk, or all of them for a whole answer."""
        text, start, finish = "", None, None
        tokens: list[TokenEvent] = []
        for event in events:
            if isinstance(event, TextEvent):
                text += event.text
            elif isinstance(event, TokenEvent):
                tokens.append(event)
            elif isinstance(event, StartEvent):
                start = event
            elif isinstance(event, EndEvent):
                finish = event.reason
        if self._prompt_only:
            text, finish, tokens = "", "length", []
        echo = self._echoes[index // self._n] if self._echoes else ""
        choice = CompletionChoice(index, echo + text if start else text, None, finish)
        if self._with_ids:
            choice.token_ids = [event.token for event in tokens]
            choice.prompt_token_ids = start.prompt if start else None
        if self._with_logprobs:
            rows = [_Row(each.token, each.logprobs, len(echo) + each.offset) for each in tokens]
            if start and start.logprobs is not None:
                rows[:0] = self._prompt_rows(start.prompt, start.logprobs, echo)
            choice.logprobs = self._table(rows)
        return choice

    def _prompt_rows(self, prompt: list[int], scores: list[Logprobs], echo: str) -> Iterator[_Row]:
        detokenizer, offset = Detokenizer(self._tokenizer), 0
        for token, logprobs in zip(prompt, [None, *scores], strict=True):
            yield _Row(token, logprobs, offset)
            text = detokenizer.feed(token)
            # The tokenizer may have added what the echo lacks: a BOS token, or a leading space.
            if echo.startswith(text, offset):
                offset += len(text)
            elif token not in self._tokenizer.special:
                offset = min(len(echo), offset + len(text.removeprefix(" ")))

    def _table(self, rows: list[_Row]) -> CompletionLogprobs:
        label = self._tokenizer.label

        def likeliest(token: int, logprobs: Logprobs) -> dict[str, float]:
            top: dict[str, float] = {}
            for candidate, logprob in [*logprobs.top, (token, logprobs.chosen)]:
                top.setdefault(label(candidate), finite(logprob))
            return top

        return CompletionLogprobs(
            [label(row.token) for row in rows],
            [finite(row.logprobs.chosen) if row.logprobs else None for row in rows],
            long_array(likeliest(r.token, r.logprobs) if r.logprobs else None for r in rows),
            [row.offset for row in rows],
        )


DIALECT = Dialect(
    body_type=CompletionBody,
    to_request=_to_request,
    encoder=_CompletionEncoder,
    encode_error=openai.encode_error,
    id_prefix="cmpl-",
    answer_type=Completion,
    error_type=openai.ErrorAnswer,
)
