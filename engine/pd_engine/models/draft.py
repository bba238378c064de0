"""Reads the draft model of `spec.speculation`, and checks that it can propose the model's tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tokenizers import Tokenizer

from pd_engine.checkpoint.files import ModelFiles, locate
from pd_engine.checkpoint.options import load_failed
from pd_engine.models.config import ModelConfig, parse_config
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings

_FIELD = "spec.speculation.draftModel"


def read_draft(
    settings: WorkerSettings, files: ModelFiles, config: ModelConfig
) -> tuple[ModelFiles, ModelConfig] | None:
    """The draft takes the model's dtype and context, and `model.quantize` if its weights are plain."""
    if settings.speculation != "Draft":
        return None
    if not settings.draft_model:
        raise FatalError(Cause.INVALID_SETTINGS, f"{_FIELD} must be set when the method is Draft")
    with naming_the_draft():
        own = locate(settings.draft_model)
        _require_same_tokens(own, files)
        options = own.config(), config.dtype, None, settings.kv_cache_dtype
        draft = parse_config(*options)
        if settings.quantize and draft.weight_format.name == "plain":
            draft = parse_config(*options, settings.quantize)
    # Beyond its own context a draft is merely wrong more often, and then it is backed off.
    return own, replace(draft, context_tokens=config.context_tokens)


@contextmanager
def naming_the_draft() -> Iterator[None]:
    try:
        yield
    except FatalError as error:
        message = error.message.removeprefix("spec.model.name: ")
        raise FatalError(error.cause, f"{_FIELD}: {message}") from None


def _require_same_tokens(draft: ModelFiles, model: ModelFiles) -> None:
    texts = [files.assets()["tokenizer.json"] for files in (draft, model)]
    if texts[0] == texts[1]:
        return
    ours, theirs = _tokens(draft, texts[0]), _tokens(model, texts[1])
    if differing := [i for i in ours.keys() | theirs.keys() if ours.get(i) != theirs.get(i)]:
        first = min(differing)
        one, other = (
            repr(each[first][:40]) if first in each else "absent" for each in (ours, theirs)
        )
        raise load_failed(
            f"{draft.name} has another tokenizer than {model.name}: token {first} is {one} in the "
            f"first and {other} in the second; use a smaller model of the same family, or Ngram"
        )


def _tokens(files: ModelFiles, text: bytes) -> dict[int, str]:
    try:
        vocabulary = Tokenizer.from_buffer(text).get_vocab()
    except ValueError as error:
        raise load_failed(f"{files.name}: tokenizer.json cannot be read: {error}") from None
    return {number: token for token, number in vocabulary.items()}
