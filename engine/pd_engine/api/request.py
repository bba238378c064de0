"""What a client asks for, in whichever dialect it asked.

Errors name a field as the chat and completions APIs do. A dialect with other names for them
translates `Failure.param` when it encodes the error.
"""

from typing import Annotated, Any, Literal

from msgspec import Struct
from pydantic import Field

Prompt = str | list[int]
JsonObject = dict[str, Any]

# A request's values and a model's own defaults must both lie in these ranges.
Temperature = Annotated[float, Field(ge=0, le=100)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]


class ChatTool(Struct, frozen=True):
    name: str
    description: str | None
    parameters: JsonObject | None
    """A JSON schema."""
    strict: bool = False
    """Whether the arguments must follow the schema even in a call that the model chose to make."""


class ChatToolCall(Struct, frozen=True):
    """A call that the model made in an earlier turn."""

    id: str
    name: str
    arguments: object
    """The parsed JSON, or the text as it was sent if that is not JSON."""


class ChatMessage(Struct, frozen=True, kw_only=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] = []


class Conversation(Struct, frozen=True, kw_only=True):
    """Everything that a chat template is given."""

    messages: list[ChatMessage]
    tools: list[ChatTool] = []
    add_generation_prompt: bool | None = None
    """If unset, the assistant's turn is opened unless the final message is continued."""
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    thinking: bool | None = None
    """Turns the model's reasoning on or off, if its template has a switch for that."""
    template_variables: JsonObject = {}


class ToolUse(Struct, frozen=True, kw_only=True):
    """The calls that the answer may make. The conversation may describe more tools than these."""

    allowed: list[ChatTool]
    required: bool
    parallel: bool


class AnswerRegex(Struct, frozen=True):
    pattern: str


class AnswerChoice(Struct, frozen=True):
    choices: list[str]


class AnswerGrammar(Struct, frozen=True):
    source: str
    """In llguidance's Lark syntax, with a rule named `start`, or in GBNF, with one named `root`."""


AnswerPattern = AnswerRegex | AnswerChoice | AnswerGrammar


class OutputOptions(Struct, frozen=True, kw_only=True):
    """How the generated tokens become events. None of this reaches a worker."""

    stream: bool = False
    stop: list[str] = []
    include_stop: bool = False
    """Whether the stop string or stop token stays in the text."""
    skip_special_tokens: bool = True
    token_ids: bool = False
    """Whether each token gets a `TokenEvent` even if no logprobs were asked for."""
    echo: bool = False
    """Whether the dialect repeats the prompt's text in each choice."""
    running_usage: bool = False
    """Whether each token gets a `UsageEvent`."""


class GenerationRequest(Struct, frozen=True, kw_only=True):
    prompt: list[Prompt] | Conversation
    add_special_tokens: bool = False
    n: int = 1
    """How many choices to generate for each prompt."""
    max_tokens: int | None = None
    """If set, the request is refused unless this many fit in the context."""
    default_max_tokens: int | None = None
    """Applies if `max_tokens` is unset, as far as it fits. If unset too, the context is the limit."""
    min_tokens: int = 0

    # Where one of these five is unset, the model's default applies.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[int, float] = {}
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logprobs: int | None = None
    """If set, each token's log-probability is reported, with this many of the likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for the tokens of the prompt."""
    response_schema: JsonObject | None = None
    """A JSON schema that the answer must follow, unless the answer is a tool call."""
    response_pattern: AnswerPattern | None = None
    """The same for an answer that is not JSON. At most one of the two is set."""
    response_param: str = "response_format"
    """The parameter that set either of them, for errors."""
    tool_use: ToolUse | None = None
    cache_salt: str = ""
    output: OutputOptions = OutputOptions()
