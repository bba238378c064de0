"""The JSON that clients send. The OpenAPI document and docs/http.md are generated from it."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    PlainValidator,
    model_validator,
)

from pd_engine.api.errors import excerpt, invalid
from pd_engine.api.http import limits

Prompt = str | list[int]


def _at_most(limit: int) -> BeforeValidator:
    """pydantic's own `max_length` looks at the entries first, and may keep an error for each."""

    def check(entries: object) -> object:
        if isinstance(entries, list | dict) and len(entries) > limit:
            raise ValueError(f"should have at most {limit} entries (got {len(entries)})")
        return entries

    return BeforeValidator(check)


def _prompts(value: object) -> list[Prompt]:
    def is_prompt(item: object) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) == {int})

    batch: Any = [value] if is_prompt(value) else value
    if not (isinstance(batch, list) and batch and all(map(is_prompt, batch))):
        raise ValueError("should be a string, a list of token ids, or a list of either, not empty")
    return batch


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("should be a string or a list of text parts")
    texts = []
    for part in content:
        match part:
            case str(text) | {"type": "text", "text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"{excerpt(kind)!r} parts are not supported, only text")
            case _:
                raise ValueError('each part should be {"type": "text", "text": "..."}')
    return "\n".join(texts)


def _stops(value: object) -> object:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _tool_choice(value: object) -> object:
    match value:
        case "none" | "auto" | "required":
            return value
        case {"function": {"name": str(name)}}:
            return NamedTool(function=FunctionName(name=name))
    raise ValueError('should be "none", "auto", "required" or {"function": {"name": "..."}}')


class Body(BaseModel):
    """Null means unset, and an unknown parameter is ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    REFUSED: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Parameters of other servers that we cannot honour, with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name, harmless in cls.REFUSED.items():
            if given.get(name) is not None and given[name] not in harmless:
                raise invalid(name, "this parameter is not supported; leave it out")
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class TextPart(Body):
    type: Literal["text"]
    text: str


class FunctionName(Body):
    name: str = Field(min_length=1, max_length=256)


class CalledFunction(FunctionName):
    arguments: str | dict[str, Any] = ""


class PastCall(Body):
    id: str = ""
    function: CalledFunction


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, PlainValidator(_text, json_schema_input_type=str | list[TextPart])] = ""
    name: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class FunctionDefinition(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


ToolChoice = Literal["none", "auto", "required"] | NamedTool
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]


class ForModel(Body):
    model: str | None = Field(
        None, max_length=1024, description="A name from `/v1/models`. If unset, the served model."
    )


class Generation(ForModel):
    """What completions and chat share."""

    REFUSED = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "prompt_logprobs": (),
        "return_tokens_as_token_ids": (False,),
        "structured_outputs": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    n: int = Field(1, ge=1, le=limits.CHOICES, description="Choices for each prompt.")
    stream: bool = Field(False, description="Answer with server-sent events.")
    stream_options: StreamOptions | None = Field(
        None,
        description="`include_usage` adds a last event with the usage. "
        "`continuous_usage_stats` puts the choice's usage so far in every event.",
    )
    temperature: float | None = Field(
        None, ge=0, le=100, description="0 is greedy. If unset, the model's, or 1."
    )
    top_p: float | None = Field(None, ge=0, le=1, description="If unset, the model's, or 1.")
    top_k: int | None = Field(
        None, ge=-1, description="0 and -1 keep every token. If unset, the model's, or 0."
    )
    min_p: float | None = Field(None, ge=0, le=1, description="If unset, the model's, or 0.")
    seed: int | None = Field(None, description="The same seed draws the same tokens.")
    presence_penalty: float = Field(0, ge=-2, le=2, description="On tokens generated so far.")
    frequency_penalty: float = Field(0, ge=-2, le=2, description="For each time one was generated.")
    repetition_penalty: float | None = Field(
        None,
        ge=0.01,
        le=100,
        description="On tokens of the prompt and the answer. If unset, the model's, or 1.",
    )
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], _at_most(limits.BIASED_TOKENS)
    ] = Field({}, description="Token id to a bias from -100 to 100.")
    stop: Annotated[
        list[Stop],
        _at_most(limits.STOP_STRINGS),
        BeforeValidator(_stops, json_schema_input_type=Stop | list[Stop]),
    ] = Field([], description="Text that ends the answer, and is left out of it.")
    stop_token_ids: Annotated[list[int], _at_most(limits.STOP_TOKENS)] = Field(
        [], description="Tokens that do the same."
    )
    include_stop_str_in_output: bool = Field(False, description="Keep what ended the answer.")
    ignore_eos: bool = Field(False, description="Go on past the model's own stop tokens.")
    min_tokens: int = Field(0, ge=0, description="Nothing stops the answer before this many.")
    response_format: ResponseFormat | None = Field(
        None, description="`text`, `json_object` or `json_schema`."
    )
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")
    return_token_ids: bool = Field(
        False, description="Add `token_ids` to each choice, and `prompt_token_ids`."
    )
    cache_salt: str = Field(
        "", max_length=1024, description="Requests share cached prefixes only if their salts agree."
    )


class CompletionBody(Generation):
    REFUSED = Generation.REFUSED | {"prompt_embeds": (), "suffix": ("",)}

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


class Conversation(Body):
    """What a chat template is given."""

    messages: Annotated[list[Message], FailFast(), _at_most(limits.MESSAGES)] = Field(
        min_length=1,
        description="Content is text, or text parts, which are joined by newlines.",
    )
    tools: Annotated[list[Tool], FailFast(), _at_most(limits.TOOLS)] = Field(
        [], description="Functions the model may call."
    )
    add_generation_prompt: bool | None = Field(
        None, description="Open the assistant's turn. True, unless the last message is continued."
    )
    continue_final_message: bool = Field(False, description="Leave the last message open.")
    reasoning_effort: str | None = Field(None, description="Passed to the chat template.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the template.")
    add_special_tokens: bool = Field(
        False, description="Let the tokenizer add its own to those of the template."
    )


class ChatBody(Conversation, Generation):
    REFUSED = Generation.REFUSED | {
        "audio": (),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    max_completion_tokens: int | None = Field(
        None, ge=1, description="If unset, `max_tokens`, or what is left of the context."
    )
    max_tokens: int | None = Field(None, ge=1, description="The older name for the same.")
    logprobs: bool = Field(False, description="Report each token's log-probability.")
    top_logprobs: int = Field(
        0, ge=0, le=limits.TOP_LOGPROBS, description="And this many of the likeliest."
    )
    tool_choice: Annotated[
        ToolChoice, PlainValidator(_tool_choice, json_schema_input_type=ToolChoice)
    ] = Field("auto", description="`none`, `auto`, `required`, or one function by name.")
    parallel_tool_calls: bool = Field(True, description="Allow more than one call in an answer.")


class TokenizeTextBody(ForModel):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(Conversation, ForModel):
    REFUSED = {"chat_template": ()}

    return_token_strs: bool = False


class DetokenizeBody(ForModel):
    tokens: list[int] = Field(fail_fast=True)
