import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from pd_engine.api.dialects.body import validate
from pd_engine.api.dialects.chat_messages import ConversationBody, to_conversation
from pd_engine.api.interface import ServedModel
from pd_engine.api.text.model_info import KEPT_MODELS, ModelInfo, ModelInfoCache
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.errors import RequestError
from tests.support.scripted_api import tiny_assets

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def models_for(fingerprints, assets):
    async def get_all():
        with ThreadPoolExecutor(2) as threads:
            cache = ModelInfoCache(threads)
            return await asyncio.gather(
                *(cache.get(ServedModel(f, assets, 9)) for f in fingerprints)
            )

    return asyncio.run(get_all())


def test_a_model_is_built_once_and_only_the_last_used_are_kept():
    others = [f"other {count}" for count in range(KEPT_MODELS)]
    first, shared, *_, rebuilt = models_for(["a", "a", *others, "a"], tiny_assets())
    assert first is shared
    assert first is not rebuilt


@pytest.mark.parametrize(
    ("assets", "reason"),
    [
        (Assets(512, {}), "no tokenizer.json"),
        (Assets(512, tiny_assets().files | {"generation_config.json": b"{"}), "generation_config"),
    ],
)
def test_a_model_with_a_broken_file_names_it(assets, reason):
    with pytest.raises(RequestError, match=reason):
        models_for(["a"], assets)


def test_generation_config_gives_the_defaults_and_stop_tokens_that_make_sense():
    config = {"eos_token_id": [1, 7, 9999], "temperature": 0.6, "top_k": 20, "top_p": 7}
    model = ModelInfo(tiny_assets(generation_config=config))
    assert model.stop_tokens == {1, 2, 7}
    assert [model.defaults[name] for name in ("temperature", "top_k", "top_p")] == [0.6, 20, 1]


def test_named_templates_and_spelt_out_special_tokens_are_understood():
    templates = [
        {"name": "default", "template": "plain{{ eos_token }}"},
        {"name": "tool_use", "template": "tools"},
    ]
    config = {"chat_template": templates, "eos_token": {"content": "<|im_end|>"}}
    model = ModelInfo(tiny_assets(tokenizer_config=config))
    chats = [
        to_conversation(validate(ConversationBody, HELLO | more))
        for more in ({}, {"tools": [{"function": {"name": "f"}}]})
    ]
    assert [model.template_for(chat).render(chat) for chat in chats] == ["plain<|im_end|>", "tools"]


def test_a_model_without_a_template_points_to_completions():
    with pytest.raises(RequestError, match="no chat template; use /v1/completions"):
        ModelInfo(tiny_assets(tokenizer_config={})).template_for(
            to_conversation(validate(ConversationBody, HELLO))
        )
