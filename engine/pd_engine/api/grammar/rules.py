"""Decides which grammar an answer follows, and which reasoning and calls to look for in it."""

from dataclasses import dataclass, replace

from llguidance import regex_to_lark

from pd_engine.api.errors import invalid, too_large
from pd_engine.api.grammar.calls import calls_after_trigger
from pd_engine.api.grammar.lark import LarkWriter
from pd_engine.api.http import limits
from pd_engine.api.request import (
    AnswerChoice,
    AnswerGrammar,
    AnswerRegex,
    Conversation,
    GenerationRequest,
    ToolUse,
)
from pd_engine.api.text.argument_types import argument_types
from pd_engine.api.text.formats import HARMONY, HARMONY_REASONING, ToolFormat, words
from pd_engine.api.text.reasoning import ExpectedReasoning
from pd_engine.api.text.template import ChatTemplate, ToolSupport
from pd_engine.api.text.tokenizer import Tokenizer
from pd_engine.api.text.tool_calls import ExpectedCalls
from pd_engine.protocol.errors import Code, RequestError

_ESCAPED = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}


@dataclass(frozen=True, slots=True)
class Constraint:
    grammar: str | None = None
    """The grammar in llguidance's Lark syntax, or None if the model may write anything."""
    param: str = "response_format"
    """The parameter that the error names if the grammar does not compile."""
    expected_calls: ExpectedCalls | None = None
    expected_reasoning: ExpectedReasoning | None = None
    looser_grammar: str | None = None
    """To use if `grammar` does not compile. It ignores the schemas of tools that are not strict."""

    @property
    def marks(self) -> frozenset[str]:
        """The marks that the parsers must see, even if they are special tokens."""
        marks = self.expected_reasoning.marks if self.expected_reasoning else frozenset()
        return marks | self.expected_calls.format.marks if self.expected_calls else marks


def for_completion(request: GenerationRequest, tokenizer: Tokenizer) -> Constraint:
    return _for_answer(request, None, tokenizer)


def for_chat(
    request: GenerationRequest,
    chat: Conversation,
    prompt: str,
    template: ChatTemplate,
    tokenizer: Tokenizer,
) -> Constraint:
    reasoning, use = template.expected_reasoning(chat, prompt), request.tool_use
    shaped = _is_shaped(request) and not (use and use.required)
    if shaped and reasoning and reasoning.as_text and reasoning.format is not HARMONY_REASONING:
        reasoning = None  # The reasoning would be part of the text, which must follow the schema.
    if use is None or (template.tool_support is ToolSupport.OFF and not use.required):
        return _for_answer(request, reasoning, tokenizer)
    if template.tool_support is ToolSupport.UNKNOWN and not use.required:
        raise invalid(
            "tool_choice",
            '"auto", the default, cannot be used, because this model\'s chat template has an unknown '
            'format for tool calls; use "required" or name a function, or set spec.model.toolFormat',
        )

    format = template.tool_format
    functions = {
        tool.name: argument_types(tool.parameters) if format.tags else {} for tool in use.allowed
    }
    calls = ExpectedCalls(format, functions, use.parallel, after_text=not shaped)
    if reasoning and format is HARMONY:
        reasoning = replace(reasoning, functions=frozenset(functions))
    # A model that was trained to call tools needs a grammar only to keep a promise of ours.
    trained = template.tool_support is ToolSupport.TEMPLATE
    restricted = len(use.allowed) < len(chat.tools) or any(tool.strict for tool in use.allowed)
    # A grammar decides where the answer ends, so it cannot be had with these.
    sets_its_length = request.ignore_eos or request.min_tokens
    if not (use.required or shaped) and (sets_its_length or (trained and not restricted)):
        return Constraint(None, "tools", replace(calls, other_format=format.inherited), reasoning)

    def grammar(*, loose: bool) -> str:
        lark = LarkWriter(tokenizer, "tools", () if format is HARMONY else format.marks)
        return lark.grammar(_turn(lark, request, use, format, reasoning, loose=loose))

    looser = grammar(loose=True)
    try:
        exact = grammar(loose=False)
    except RequestError as error:
        if error.failure.code is not Code.REQUEST_TOO_LARGE:
            raise
        exact = looser
    return Constraint(exact, "tools", calls, reasoning, looser if looser != exact else None)


def _is_shaped(request: GenerationRequest) -> bool:
    return request.response_schema is not None or request.response_pattern is not None


def _for_answer(
    request: GenerationRequest, reasoning: ExpectedReasoning | None, tokenizer: Tokenizer
) -> Constraint:
    if not _is_shaped(request):
        return Constraint(expected_reasoning=reasoning)
    param = request.response_param
    lark = LarkWriter(tokenizer, param)
    start = (
        f"{_thinking(lark, reasoning)} {_answer_opening(lark, reasoning)} {_shape(lark, request)}"
    )
    return Constraint(lark.grammar(start), param, expected_reasoning=reasoning)


def _turn(
    lark: LarkWriter,
    request: GenerationRequest,
    use: ToolUse,
    format: ToolFormat,
    reasoning: ExpectedReasoning | None,
    *,
    loose: bool,
) -> str:
    opening = _answer_opening(lark, reasoning)
    calls = lark.rule(calls_after_trigger(lark, format, use, loose=loose))
    thinking_marks = reasoning.marks if reasoning else ()
    if format is HARMONY:
        ways = [f"{lark.markup(format.trigger)} {calls}"]
    else:
        ways = [f"{opening} {lark.markup(format.trigger)} {calls}"]
    if use.required:
        pass
    elif _is_shaped(request):
        ways.append(f"{opening} {_shape(lark, request)}")
    elif not format.trigger:
        # Any answer that begins as JSON does would be read as a call.
        ways.append(f"{opening} /\\s*[^{{\\s](?s:.*)/ {lark.text(thinking_marks)}")
    else:
        marks = [*format.triggers, *thinking_marks]
        text = lark.text(marks)
        triggered = lark.either(lark.text_until(trigger, marks) for trigger in format.triggers)
        # Free text includes none at all, so this covers an answer that is only calls.
        ways = ways * (format is HARMONY) + [f"{opening} ({text} | {triggered} {calls})"]
    return f"{_thinking(lark, reasoning)} {lark.either(ways)}"


def _thinking(lark: LarkWriter, reasoning: ExpectedReasoning | None) -> str:
    """Free text comes first in the grammar itself, so a worker that resumes the request follows it."""
    if reasoning is None or reasoning.start == "after":
        return ""
    format = reasoning.format
    end, *_ = words(format.closing)
    thought = f"{lark.text_until(end)} {lark.markup(format.closing.removeprefix(end))}"
    if format is not HARMONY_REASONING:
        thought += " /\\n{1,2}/?"
    return (
        thought if reasoning.start == "inside" else f"({lark.opening(format.opening)} {thought})?"
    )


def _answer_opening(lark: LarkWriter, reasoning: ExpectedReasoning | None) -> str:
    if reasoning and reasoning.format is HARMONY_REASONING and reasoning.start != "after":
        return lark.markup(reasoning.format.answer_opening)
    return ""


def _shape(lark: LarkWriter, request: GenerationRequest) -> str:
    match request.response_pattern:
        case AnswerRegex(pattern):
            check_length(len(pattern), request.response_param)
            return lark.rule(f"/{regex_to_lark(pattern)}/")
        case AnswerChoice(choices):
            check_length(sum(map(len, choices)), request.response_param)
            # As one lexeme, because the parser cannot follow more than 2,000 at one place.
            return lark.rule(f"/(?:{'|'.join(each.translate(_ESCAPED) for each in choices)})/")
        case AnswerGrammar(source):
            check_length(len(source), request.response_param)
            return lark.rule(f"%lark {{\n{source}\n}}")
    return lark.json(request.response_schema or {})


def check_length(length: int, param: str) -> None:
    if length > limits.SCHEMA_BYTES:
        raise too_large(param, f"the grammar takes more than {limits.SCHEMA_BYTES} bytes")
