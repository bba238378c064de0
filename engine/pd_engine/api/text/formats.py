"""How each family of models writes its reasoning and its tool calls.

One row here is all that a format needs. The parsers, the grammars, the history and the description
of tools in a system prompt all work from it.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pd_engine.api.request import ChatToolCall

MARK = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
"""What a tokenizer may have as one added token."""


def words(markup: str) -> tuple[str, ...]:
    """Models vary in the blank space between these, so a parser allows any."""
    return tuple(word for part in MARK.split(markup) for word in part.split())


@dataclass(frozen=True)
class ReasoningFormat:
    signs: tuple[str, ...]
    """A chat template that contains all of these uses the format."""
    opening: str
    closing: str
    answer_opening: str = ""
    answer_closing: str = ""

    @cached_property
    def marks(self) -> frozenset[str]:
        markup = self.opening + self.closing + self.answer_opening + self.answer_closing
        return frozenset(MARK.findall(markup))


HARMONY_REASONING = ReasoningFormat(
    ("<|channel|>", "<|message|>"),
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
)

REASONING_FORMATS = {
    "Harmony": HARMONY_REASONING,
    "Granite": ReasoningFormat(
        ("</think>", "<response>"), "<think>", "</think>", "<response>", "</response>"
    ),
    "Think": ReasoningFormat(("think>",), "<think>", "</think>"),
    "Mistral": ReasoningFormat(("[THINK]",), "[THINK]", "[/THINK]"),
}
"""By the name that `spec.model.reasoningFormat` gives. The first whose signs fit is taken."""


@dataclass(frozen=True)
class ArgumentTags:
    """Each argument is `opening`, its name, `middle`, its value and `closing`. Strings are unquoted."""

    opening: str
    middle: str
    closing: str


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A turn's calls are `opening`, then the calls with `separator` between them, then `closing`.

    A call is `head`, the name, `neck`, the arguments and `tail`. If there is no neck, the name and the
    arguments are the members of one JSON object.
    """

    signs: tuple[str, ...]
    """A chat template that contains all of these uses the format."""
    opening: str = ""
    head: str = ""
    neck: str = ""
    tail: str = ""
    separator: str = ""
    closing: str = ""
    arguments_key: str = "arguments"
    tags: ArgumentTags | None = None
    """If unset, the arguments are JSON."""
    id_mark: str = ""
    """May follow the name, and is then followed by an id that matches `id_pattern`."""
    id_pattern: str = ""
    numbered_ids: bool = False
    """Whether the model knows a call by its name and its number in the conversation."""
    parallel: bool = True
    other_trigger: str = ""
    """What the model also writes in place of the trigger."""
    silent_marks: tuple[str, ...] = ()
    """Special tokens that may stand before or after the calls. They add nothing to the text."""
    inherited: "ToolFormat | None" = None
    """The format of the model's base, in which it sometimes begins an answer."""

    @cached_property
    def trigger(self) -> str:
        """The word that begins the calls. If there is none, they can only begin the answer."""
        return next(iter(words(self.opening + self.head)), "")

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.trigger, self.other_trigger)))

    @cached_property
    def marks(self) -> frozenset[str]:
        markup = [self.opening, self.head, self.neck, self.tail, self.closing, self.id_mark]
        markup.append(self.other_trigger)
        if self.tags:
            markup += [self.tags.opening, self.tags.middle, self.tags.closing]
        return frozenset(MARK.findall(" ".join(markup)))

    def own_id(self, name: str, number: int) -> str | None:
        """The id that a call must have in the history, if the model knows only one kind."""
        return f"functions.{name}{self.id_mark}{number}" if self.numbered_ids else None

    def around_arguments(self, name: str) -> tuple[str, str]:
        """What stands between the head and the arguments, and what follows the arguments."""
        if self.neck:
            return name + self.neck, self.tail
        return f'{{"name": {as_json(name)}, "{self.arguments_key}": ', "}" + self.tail

    def write(self, calls: Sequence[ChatToolCall]) -> str:
        return self.opening + self.separator.join(map(self._write_one, calls)) + self.closing

    def _write_one(self, call: ChatToolCall) -> str:
        name = call.name
        if self.numbered_ids:
            name += self.id_mark + (call.id.rpartition(self.id_mark)[2] or "0")
        before, after = self.around_arguments(name)
        if self.tags and isinstance(call.arguments, dict):
            tags = self.tags
            arguments = "".join(
                f"{tags.opening}{key}{tags.middle}"
                f"{value if isinstance(value, str) else as_json(value)}{tags.closing}"
                for key, value in call.arguments.items()
            )
        else:
            arguments = as_json(call.arguments)
        return self.head + before + arguments + after


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


PLAIN = ToolFormat(signs=(), separator="\n")
"""For calls that a grammar forces on a model whose own format we do not know."""

HARMONY = ToolFormat(
    signs=HARMONY_REASONING.signs,
    head="<|channel|>commentary to=functions.",
    neck=" <|constrain|>json<|message|>",
    parallel=False,
)
_LLAMA = ToolFormat(
    signs=("header", '"parameters"'),
    arguments_key="parameters",
    separator="; ",
    silent_marks=("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
)


def _deepseek(markup: str) -> str:
    """DeepSeek's marks use a full-width bar and a low block, which are hard to tell from ASCII."""
    return markup.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\u2581")


TOOL_FORMATS = {
    "Harmony": HARMONY,
    "Kimi": ToolFormat(
        signs=("<|im_middle|>", "tool_declare"),
        opening="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.",
        id_mark=":",
        id_pattern="[0-9]{1,4}",
        numbered_ids=True,
        neck="<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
    ),
    "DeepSeekV3": ToolFormat(
        signs=(_deepseek("<|tool_calls_begin|>"), "```json"),
        opening=_deepseek("<|tool_calls_begin|>"),
        head=_deepseek("<|tool_call_begin|>function<|tool_sep|>"),
        neck="\n```json\n",
        tail=_deepseek("\n```<|tool_call_end|>"),
        separator="\n",
        closing=_deepseek("<|tool_calls_end|>"),
    ),
    "DeepSeekV31": ToolFormat(
        signs=(_deepseek("<|tool_calls_begin|>"),),
        opening=_deepseek("<|tool_calls_begin|>"),
        head=_deepseek("<|tool_call_begin|>"),
        neck=_deepseek("<|tool_sep|>"),
        tail=_deepseek("<|tool_call_end|>"),
        closing=_deepseek("<|tool_calls_end|>"),
    ),
    "Glm": ToolFormat(
        signs=("<tool_call>", "<arg_key>"),
        head="<tool_call>",
        neck="\n",
        tags=ArgumentTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        tail="</tool_call>",
        separator="\n",
    ),
    "Qwen3Coder": ToolFormat(
        signs=("<tool_call>", "<function=", "<parameter="),
        head="<tool_call>\n<function=",
        neck=">\n",
        tags=ArgumentTags("<parameter=", ">\n", "\n</parameter>\n"),
        tail="</function>\n</tool_call>",
        separator="\n",
    ),
    "Functionary": ToolFormat(
        signs=("<function=", "</function>"),
        head="<function=",
        neck=">",
        tail="</function>",
        inherited=_LLAMA,
    ),
    "Mistral": ToolFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        head="[TOOL_CALLS]",
        id_mark="[CALL_ID]",
        id_pattern="[a-zA-Z0-9]{9}",
        neck="[ARGS]",
    ),
    "MistralNemo": ToolFormat(
        signs=("[TOOL_CALLS]",), opening="[TOOL_CALLS][", separator=", ", closing="]"
    ),
    "Granite": ToolFormat(
        signs=("<|tool_call|>", "<|start_of_role|>"),
        opening="<|tool_call|>[",
        other_trigger="<tool_call>",
        separator=", ",
        closing="]",
    ),
    "Hermes": ToolFormat(
        signs=("<tool_call>", '"arguments"'),
        head="<tool_call>\n",
        tail="\n</tool_call>",
        separator="\n",
    ),
    "Llama": _LLAMA,
}
"""By the name that `spec.model.toolFormat` gives. The first whose signs fit is taken."""
