"""Lays pieces out as a completion or a chat completion, event by event or whole."""

import secrets
import time
from abc import ABC, abstractmethod

from msgspec import Struct

from pd_engine.api.decoder import Piece
from pd_engine.api.dialects import answers
from pd_engine.api.dialects.openai import ChatBody
from pd_engine.api.prepare import Job
from pd_engine.api.text.tokenizer import Detokenizer
from pd_engine.api.text.tool_calls import CallParser, CallPart
from pd_engine.protocol.sampling import Logprobs

ID_PREFIXES = COMPLETION_PREFIX, CHAT_PREFIX = "cmpl-", "chatcmpl-"

_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def _token_ids(pieces: list[Piece]) -> list[int]:
    return [piece.sample.token for piece in pieces if piece.sample]


class Format(ABC):
    def __init__(self, job: Job, id_prefix: str, model_name: str) -> None:
        self._job = job
        self._head = id_prefix + job.orders[0].request_id, int(time.time()), model_name
        self._with_ids = job.body.return_token_ids
        self._with_logprobs = job.orders[0].sampling.logprobs is not None
        self._only_scores = job.body.max_tokens == 0
        options = job.body.stream_options
        self._running_usage = bool(options and options.continuous_usage_stats)

    @abstractmethod
    def event(self, piece: Piece) -> Struct:
        """Called for each piece of each choice, in order."""

    @abstractmethod
    def usage_event(self, last_pieces: list[Piece]) -> Struct: ...

    @abstractmethod
    def whole(self, choices: list[list[Piece]]) -> Struct: ...

    def _usage(self, last_pieces: list[Piece], choices_per_prompt: int) -> answers.Usage:
        one_per_prompt = last_pieces[::choices_per_prompt]
        prompt = sum(len(self._job.orders[piece.index].prompt) for piece in one_per_prompt)
        cached = sum(piece.cached_tokens for piece in one_per_prompt)
        generated = 0 if self._only_scores else sum(piece.generated for piece in last_pieces)
        details = answers.PromptTokensDetails(cached)
        return answers.Usage(prompt, generated, prompt + generated, details)


class CompletionFormat(Format):
    def event(self, piece: Piece) -> answers.Completion:
        usage = self._usage([piece], 1) if self._running_usage else None
        return answers.Completion(*self._head, [self._choice([piece], piece.text)], usage)

    def usage_event(self, last_pieces: list[Piece]) -> answers.Completion:
        return answers.Completion(*self._head, [], self._usage(last_pieces, self._job.body.n))

    def whole(self, choices: list[list[Piece]]) -> answers.Completion:
        return answers.Completion(
            *self._head,
            [self._choice(pieces, "".join(piece.text for piece in pieces)) for pieces in choices],
            self._usage([pieces[-1] for pieces in choices], self._job.body.n),
        )

    def _choice(self, pieces: list[Piece], text: str) -> answers.CompletionChoice:
        job, start = self._job, pieces[0]
        choice = answers.CompletionChoice(start.index, text, None, pieces[-1].finish)
        if self._only_scores:
            choice.text, choice.finish_reason, pieces = "", "length", []
        echo = job.echoes[start.index // job.body.n] if job.echoes else ""
        if echo and start.first:
            choice.text = echo + choice.text
        if self._with_ids:
            choice.token_ids = _token_ids(pieces)
            choice.prompt_token_ids = job.orders[start.index].prompt if start.first else None
        if self._with_logprobs:
            table = choice.logprobs = answers.CompletionLogprobs([], [], [], [])
            if job.echoes and start.first and start.sample:
                self._add_prompt(table, start.index, echo, start.sample.prompt_logprobs or [])
            for piece in pieces:
                if sample := piece.sample:
                    self._add(table, sample.token, sample.logprobs, len(echo) + piece.offset)
        return choice

    def _add_prompt(
        self, table: answers.CompletionLogprobs, index: int, echo: str, scores: list[Logprobs]
    ) -> None:
        detokenizer, offset = Detokenizer(self._job.vocabulary), 0
        for token, logprobs in zip(self._job.orders[index].prompt, [None, *scores], strict=True):
            self._add(table, token, logprobs, offset)
            text = detokenizer.feed(token)
            # The tokenizer may have added what the echo lacks: a BOS token, or a leading space.
            if echo.startswith(text, offset):
                offset += len(text)
            elif token not in self._job.vocabulary.special:
                offset = min(len(echo), offset + len(text.removeprefix(" ")))

    def _add(
        self, table: answers.CompletionLogprobs, token: int, logprobs: Logprobs | None, offset: int
    ) -> None:
        label = self._job.vocabulary.label
        top: dict[str, float] = {}
        for candidate, logprob in [*logprobs.top, (token, logprobs.chosen)] if logprobs else ():
            top.setdefault(label(candidate), _finite(logprob))
        table.tokens.append(label(token))
        table.token_logprobs.append(_finite(logprobs.chosen) if logprobs else None)
        table.top_logprobs.append(top or None)
        table.text_offset.append(offset)


class ChatFormat(Format):
    def __init__(self, job: Job, id_prefix: str, model_name: str) -> None:
        super().__init__(job, id_prefix, model_name)
        calling = job.constraint.calling
        self._parsers = [CallParser(calling) for _ in job.orders] if calling else []

    def event(self, piece: Piece) -> answers.ChatChunk:
        delta = answers.Delta(None, piece.text)
        choice = answers.ChunkChoice(piece.index, delta, None, piece.finish)
        chunk = answers.ChatChunk(*self._head, [choice])
        if self._parsers:
            content, parts, choice.finish_reason = self._split(piece, piece.text)
            delta.content = content or None
            delta.tool_calls = [_call_delta(part) for part in parts] or None
        if piece.first:
            delta.role = "assistant"
            chunk.prompt_token_ids = self._job.orders[0].prompt if self._with_ids else None
        if self._with_ids:
            choice.token_ids = _token_ids([piece])
        if self._with_logprobs:
            choice.logprobs = self._logprobs([piece])
        if self._running_usage:
            chunk.usage = self._usage([piece], 1)
        return chunk

    def usage_event(self, last_pieces: list[Piece]) -> answers.ChatChunk:
        return answers.ChatChunk(*self._head, [], self._usage(last_pieces, self._job.body.n))

    def whole(self, choices: list[list[Piece]]) -> answers.ChatCompletion:
        return answers.ChatCompletion(
            *self._head,
            [self._choice(pieces) for pieces in choices],
            self._usage([pieces[-1] for pieces in choices], self._job.body.n),
            self._job.orders[0].prompt if self._with_ids else None,
        )

    def _choice(self, pieces: list[Piece]) -> answers.ChatChoice:
        last, text = pieces[-1], "".join(piece.text for piece in pieces)
        content, parts, finish = (
            self._split(last, text) if self._parsers else (text, [], last.finish)
        )
        calls = [
            answers.ToolCall(_call_id(), answers.Function(part.name or "", part.arguments))
            for part in parts
        ]
        return answers.ChatChoice(
            last.index,
            answers.AssistantMessage(None if calls and not content else content, None, calls),
            self._logprobs(pieces) if self._with_logprobs else None,
            finish,
            _token_ids(pieces) if self._with_ids else None,
        )

    def _split(self, piece: Piece, text: str) -> tuple[str, list[CallPart], answers.Finish | None]:
        parser = self._parsers[piece.index]
        content, parts = parser.feed(text, last=piece.finish is not None)
        called = piece.finish == "stop" and parser.calls
        return content, parts, "tool_calls" if called else piece.finish

    def _logprobs(self, pieces: list[Piece]) -> answers.ChatLogprobs:
        vocabulary = self._job.vocabulary

        def entry(token: int, logprob: float) -> tuple[str, float, list[int]]:
            return vocabulary.label(token), _finite(logprob), list(vocabulary.bytes_of(token))

        return answers.ChatLogprobs(
            [
                answers.ChosenLogprob(
                    *entry(sample.token, sample.logprobs.chosen),
                    [answers.TokenLogprob(*entry(*other)) for other in sample.logprobs.top],
                )
                for piece in pieces
                if (sample := piece.sample) and sample.logprobs
            ]
        )


def _call_id() -> str:
    return "call_" + secrets.token_hex(12)


def _call_delta(part: CallPart) -> answers.ToolCallDelta:
    function = answers.FunctionDelta(part.arguments, part.name)
    if part.name is None:
        return answers.ToolCallDelta(part.index, function)
    return answers.ToolCallDelta(part.index, function, _call_id(), "function")


def format_for(job: Job, model_name: str) -> Format:
    if isinstance(job.body, ChatBody):
        return ChatFormat(job, CHAT_PREFIX, model_name)
    return CompletionFormat(job, COMPLETION_PREFIX, model_name)
