"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in the shapes that vLLM gives them."""

from msgspec import Struct
from pydantic import Field

from pd_engine.api.answer_memory import text_bytes
from pd_engine.api.dialects.body import ModelBody, decode, validate
from pd_engine.api.dialects.chat_messages import ConversationBody, to_conversation
from pd_engine.api.errors import too_large
from pd_engine.api.http import limits
from pd_engine.api.text.model_info import ModelInfo


class TokenizeTextBody(ModelBody):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ConversationBody, ModelBody):
    REFUSED = {"chat_template": ()}

    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: list[int] = Field(fail_fast=True)


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class TokenizerInfo(Struct):
    """lm-evaluation-harness needs `eos_token` to be present, and takes the tokens as text."""

    tokenizer_class: str | None
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    model_max_length: int
    chat_template: str | None


def tokenizer_info(model: ModelInfo, context_tokens: int) -> TokenizerInfo:
    named = model.special_tokens.get
    return TokenizerInfo(
        model.tokenizer_class,
        named("bos_token"),
        named("eos_token"),
        named("pad_token"),
        named("unk_token"),
        context_tokens,
        model.template_source,
    )


def parse_tokenize(raw: bytes) -> TokenizeTextBody | TokenizeChatBody:
    given = decode(raw)
    if given.get("messages") is None:
        return validate(TokenizeTextBody, given)
    return validate(TokenizeChatBody, given)


def tokenize(
    body: TokenizeTextBody | TokenizeChatBody, model: ModelInfo, context_tokens: int
) -> Tokenized:
    if isinstance(body, TokenizeTextBody):
        param, text = "prompt", body.prompt
    else:
        conversation = to_conversation(body)
        param, text = "messages", model.template_for(conversation).render(conversation)
    tokens = tokens_of(text, param, model, add_special_tokens=body.add_special_tokens)
    spellings = list(map(model.tokenizer.spelling, tokens)) if body.return_token_strs else None
    return Tokenized(len(tokens), context_tokens, tokens, spellings)


def tokens_of(text: str, param: str, model: ModelInfo, *, add_special_tokens: bool) -> list[int]:
    """For a text that need not fit the context."""
    if len(text) > limits.TOKENIZE_CHARACTERS:
        raise too_large(param, f"at most {limits.TOKENIZE_CHARACTERS} characters can be tokenized")
    return model.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def detokenize(body: DetokenizeBody, model: ModelInfo) -> Detokenized:
    model.check_tokens(body.tokens, "tokens")
    if text_bytes(body.tokens, model.tokenizer) > limits.DETOKENIZE_BYTES:
        raise too_large("tokens", f"their text would be over {limits.DETOKENIZE_BYTES} bytes")
    return Detokenized(model.tokenizer.decode(body.tokens))
