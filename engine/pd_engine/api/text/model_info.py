"""What the API knows of each model: its tokenizer, chat template, stop tokens and defaults."""

import asyncio
import json
import logging
from concurrent.futures import Executor
from typing import Any

import jinja2
from pydantic import BaseModel, ConfigDict, ValidationError

from pd_engine.api.errors import invalid
from pd_engine.api.interface import ServedModel
from pd_engine.api.request import Conversation, Probability, RepetitionPenalty, Temperature, TopK
from pd_engine.api.text.template import AS_THE_MODEL_SAYS, ChatSettings, ChatTemplate
from pd_engine.api.text.tokenizer_process import load_tokenizer
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.errors import Code, RequestError

log = logging.getLogger(__name__)

KEPT_MODELS = 3
"""Two models are served during a rollout, and a third if another rollout interrupts that one."""


class _SamplingDefaults(BaseModel):
    """What generation_config.json may set. The values here leave the distribution unchanged."""

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: Temperature = 1.0
    top_p: Probability = 1.0
    top_k: TopK = 0
    min_p: Probability = 0.0
    repetition_penalty: RepetitionPenalty = 1.0


def _json_file(assets: Assets, name: str) -> dict[str, Any]:
    try:
        settings = json.loads(assets.files.get(name, b"{}"))
    except ValueError as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{name} is not a JSON object")
    return settings


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in spellings.items() if isinstance(text, str)}


def _template_sources(assets: Assets, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    if "chat_template.jinja" in assets.files:
        return {"default": assets.files["chat_template.jinja"].decode()}
    sources = tokenizer_config.get("chat_template") or []
    if isinstance(sources, str):
        return {"default": sources}
    return {entry["name"]: entry["template"] for entry in sources}


def _defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in generation_config.items() if value is not None}
    try:
        return _SamplingDefaults.model_validate(given).model_dump()
    except ValidationError as error:
        for fault in error.errors():
            name = str(fault["loc"][0])
            reason = f"{name}: {fault['msg']} (got {given.pop(name)!r})"
            log.warning("ignoring a default in generation_config.json: %s", reason)
    return _SamplingDefaults.model_validate(given).model_dump()


class ModelInfo:
    """Is slow to build and never changes afterwards, so threads can share it."""

    def __init__(self, assets: Assets, chat: ChatSettings = AS_THE_MODEL_SAYS) -> None:
        if "tokenizer.json" not in assets.files:
            raise ValueError("it has no tokenizer.json")
        self.vocab_size = assets.vocab_size
        self.tokenizer = load_tokenizer(assets.files["tokenizer.json"])
        tokenizer_config = _json_file(assets, "tokenizer_config.json")
        generation_config = _json_file(assets, "generation_config.json")
        special = _special_tokens(_json_file(assets, "special_tokens_map.json"))
        special |= _special_tokens(tokenizer_config)
        self.special_tokens = special
        self.tokenizer_class: str | None = tokenizer_config.get("tokenizer_class")
        self.defaults = _defaults(generation_config)

        named = (generation_config or _json_file(assets, "config.json")).get("eos_token_id")
        ends = named if isinstance(named, list) else [named]
        ends = [*ends, self.tokenizer.find(special.get("eos_token", ""))]
        self.stop_tokens = {end for end in ends if type(end) is int and 0 <= end < self.vocab_size}

        self._templates: dict[str, ChatTemplate] = {}
        self._why_no_template = "the model has no chat template"
        given = {"default": chat.template} if chat.template else None
        try:
            for name, source in (given or _template_sources(assets, tokenizer_config)).items():
                self._templates[name] = ChatTemplate(source, special, chat)
        except jinja2.TemplateError as error:
            self._why_no_template = f"the model's chat template is broken ({error})"

    @property
    def template_source(self) -> str | None:
        """The template for a chat without tools."""
        return self._templates["default"].source if "default" in self._templates else None

    def template_for(self, chat: Conversation) -> ChatTemplate:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise invalid("messages", f"{self._why_no_template}; use /v1/completions")
        return self._templates[name]

    def check_tokens(self, tokens: list[int], param: str) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocab_size:
                raise invalid(param, f"token id {token} is not from 0 to {self.vocab_size - 1}")


def _build(assets: Assets, chat: ChatSettings) -> ModelInfo | str:
    """Returns the reason if the model's files cannot be used."""
    try:
        return ModelInfo(assets, chat)
    except Exception as error:  # The tokenizers library raises a plain Exception.
        log.error("the model cannot be served: %s", error)
        return f"the model cannot be served: {error}"


class ModelInfoCache:
    """Builds each fingerprint's `ModelInfo` once, in a thread, however many requests wait for it."""

    def __init__(self, threads: Executor, chat: ChatSettings = AS_THE_MODEL_SAYS) -> None:
        self._chat = chat
        self._threads = threads
        self._models: dict[str, asyncio.Future[ModelInfo | str]] = {}

    async def get(self, served: ServedModel) -> ModelInfo:
        build = self._models.pop(served.fingerprint, None)
        # A build that failed is tried again, since it may only have lacked memory or descriptors.
        if build is None or (build.done() and isinstance(build.result(), str)):
            build = asyncio.wrap_future(self._threads.submit(_build, served.assets, self._chat))
        self._models[served.fingerprint] = build
        if len(self._models) > KEPT_MODELS:
            del self._models[next(iter(self._models))]
        model = await asyncio.shield(build)
        if isinstance(model, str):
            raise RequestError(Code.INTERNAL_ERROR, model)
        return model
