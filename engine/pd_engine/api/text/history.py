"""Rewrites the history that a client sends into one that the model's template renders well.

Clients trim histories, split turns, reorder results, and bring ids that another server made. A
conversation that the template can render as it is stays unchanged.
"""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby

from msgspec.structs import replace

from pd_engine.api.request import ChatMessage, ChatToolCall
from pd_engine.api.text.abilities import Abilities
from pd_engine.api.text.formats import HARMONY_REASONING, ReasoningFormat, ToolFormat
from pd_engine.api.text.reasoning import ExpectedReasoning, ReasoningParser
from pd_engine.api.text.tool_prompt import INSTRUCTING, count_instructions, describe_result

NO_RESULT = "The call returned no result."
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")

Messages = list[ChatMessage]


def rewrite(
    messages: Messages, can: Abilities, calls: ToolFormat, reasoning: ReasoningFormat | None
) -> Messages:
    messages = list(_with_results_after_calls(_with_whole_turns(messages)))
    messages = list(_with_usable_ids(messages, can, calls))
    if not can.several_calls:
        messages = list(_with_one_call_a_turn(messages))
    if reasoning:
        messages = list(_with_reasoning_in_place(messages, can, reasoning))
    messages = [_as_text_if_needed(message, can, calls) for message in messages]
    return _with_roles_in_order(_with_instructions_in_place(messages, can), can)


def _joined(messages: Messages) -> ChatMessage:
    if len(messages) == 1:
        return messages[0]
    return replace(
        messages[0],
        content="\n\n".join(each.content for each in messages if each.content),
        reasoning_content="\n\n".join(filter(None, (m.reasoning_content for m in messages)))
        or None,
        tool_calls=[call for each in messages for call in each.tool_calls],
    )


def _with_whole_turns(messages: Messages) -> Messages:
    """Some clients send a turn's reasoning, its text and each of its calls as separate messages."""
    whole: Messages = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        split = role == "assistant" and any(each.tool_calls or not each.content for each in run)
        whole += [_joined(run)] if split else run
    return whole


def _with_results_after_calls(messages: Messages) -> Iterator[ChatMessage]:
    """Gives every call one result, in the order of the calls, since many templates show no ids."""
    starts = [at for at, message in enumerate(messages) if at == 0 or message.role == "assistant"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        turn, *later = messages[start:end]
        if turn.role != "assistant":
            later.insert(0, turn)
        else:
            yield turn
            if later:
                results, later = _matched(turn.tool_calls, later)
                yield from results
        # A result is left over if the client has trimmed its call away.
        yield from (_as_user(each) if each.role == "tool" else each for each in later)


def _matched(calls: list[ChatToolCall], later: Messages) -> tuple[Messages, Messages]:
    """Returns a result for each call, found by id, by name or else by order, and the other messages."""
    found: dict[int, ChatMessage] = {}
    others = dict(enumerate(later))
    for of_call, of_result in (("id", "tool_call_id"), ("name", "name"), ("", "")):
        waiting: defaultdict[object, deque[int]] = defaultdict(deque)
        for at, call in enumerate(calls):
            if at not in found:
                waiting[getattr(call, of_call, None)].append(at)
        for at, message in list(others.items()):
            if message.role == "tool" and (fitting := waiting[getattr(message, of_result, None)]):
                found[fitting.popleft()] = others.pop(at)
    missing = ChatMessage(role="tool", content=NO_RESULT)
    return [found.get(at, missing) for at in range(len(calls))], list(others.values())


def _with_usable_ids(
    messages: Messages, can: Abilities, format: ToolFormat
) -> Iterator[ChatMessage]:
    """An id depends only on what precedes it, so that the next turn's prompt has the same prefix."""
    used: set[str] = set()
    unanswered: deque[ChatToolCall] = deque()
    for message in messages:
        if message.role == "tool":
            call = unanswered.popleft()
            name = message.name if can.results else call.name
            yield replace(message, tool_call_id=call.id, name=name)
            continue
        for call in message.tool_calls if message.role == "assistant" else ():
            id = call.id
            if own := format.own_id(call.name, len(used)):
                id = own
            elif not id or id in used or not (can.any_call_id or _SHORT_ID.fullmatch(id)):
                id = hashlib.sha256(f"{len(used)} {id}".encode()).hexdigest()[:9]
            used.add(id)
            unanswered.append(replace(call, id=id, arguments=_as_object(call.arguments)))
        yield replace(message, tool_calls=list(unanswered))


def _as_object(arguments: object) -> object:
    """A model may have written broken JSON, but templates go through the arguments by name."""
    if isinstance(arguments, dict):
        return arguments
    return {} if arguments in (None, "", []) else {"input": arguments}


def _with_one_call_a_turn(messages: Messages) -> Iterator[ChatMessage]:
    later: deque[ChatMessage] = deque()
    for message in messages:
        if len(message.tool_calls) > 1:
            first, *rest = message.tool_calls
            yield replace(message, tool_calls=[first])
            later += (ChatMessage(role="assistant", content="", tool_calls=[call]) for call in rest)
        else:
            yield message
            if later:
                yield later.popleft()
    yield from later


def _with_reasoning_in_place(
    messages: Messages, can: Abilities, format: ReasoningFormat
) -> Iterator[ChatMessage]:
    """As templates do themselves, this keeps only the reasoning since the user last spoke."""
    asked_at = max((at for at, each in enumerate(messages) if each.role == "user"), default=-1)
    for at, message in enumerate(messages):
        thought, content = message.reasoning_content, message.content
        if message.role != "assistant":
            yield message
            continue
        if format is HARMONY_REASONING and "<|message|>" in content:
            # Another server left the marks in the text, where the template refuses them.
            inline, content = ReasoningParser(ExpectedReasoning(format)).feed(content, last=True)
            thought = thought or inline or None
        if thought and content and message.tool_calls and not can.reasoning_beside_text:
            thought, content = f"{thought}\n\n{content}", ""
        elif thought and not can.reasoning and at > asked_at and format.closing not in content:
            content = f"{format.opening}\n{thought}\n{format.closing}\n{content}"
        yield replace(message, content=content, reasoning_content=thought)


def _as_text_if_needed(message: ChatMessage, can: Abilities, format: ToolFormat) -> ChatMessage:
    if message.tool_calls and not can.calls:
        gap = "\n" if message.content and not message.content.endswith("\n") else ""
        content = message.content + gap + format.write(message.tool_calls)
        return replace(message, content=content, tool_calls=[])
    return _as_user(message) if message.role == "tool" and not can.results else message


def _as_user(result: ChatMessage) -> ChatMessage:
    return ChatMessage(role="user", content=describe_result(result.name, result.content))


def _with_instructions_in_place(messages: Messages, can: Abilities) -> Messages:
    count = count_instructions(messages)
    first, rest = messages[:count], messages[count:]
    if not can.later_system:
        first = [_joined(first)] if first else []
        rest = [replace(each, role="user") if each.role in INSTRUCTING else each for each in rest]
    users = [at for at, message in enumerate(rest) if message.role == "user"]
    if not first or (can.system and (can.system_before_results or len(rest) - 1 in users)):
        return first + rest
    if not users:
        return [replace(_joined(first), role="user"), *rest]
    # A template that has a place for the instructions only in the last message puts them first in it.
    at = users[-1] if can.system else users[0]
    rest[at] = replace(rest[at], content=_joined([*first, rest[at]]).content)
    return rest


def _with_roles_in_order(messages: Messages, can: Abilities) -> Messages:
    count = count_instructions(messages)
    ordered, spoken = messages[:count], messages[count:]
    if spoken and spoken[0].role == "assistant" and not can.assistant_first:
        ordered.append(ChatMessage(role="user", content=""))
    for role, group in groupby(spoken, lambda message: message.role):
        run, previous = list(group), ordered[-1].role if ordered else None
        if role == "user" and previous == "tool" and not can.user_after_results:
            ordered.append(ChatMessage(role="assistant", content=""))
        ordered += run if can.repeated_roles or role == "tool" else [_joined(run)]
    return ordered
