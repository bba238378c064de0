"""Published models call a tool by their own choice, and use its result."""

import json

import openai
import pytest
from huggingface_hub import snapshot_download

from tests.support.checkpoints import REAL_MODEL
from tests.support.fleet import MODEL_NAME, running_fleet

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Get the weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string"}},
                "required": ["city"],
                "additionalProperties": False,
            },
            "strict": True,
        },
    }
]


def tool_loop(model, dtype):
    """Returns the model's two turns. One worker does both phases, so the weights are loaded once."""
    snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.jinja"])
    settings = {"dtype": dtype, "kv_cache_tokens": 2048, "disaggregation": "Adaptive"}
    with running_fleet(model=model, prefill=[], **settings) as fleet:
        client = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="-", timeout=1500, max_retries=0)
        messages = [{"role": "user", "content": "What is the weather in Paris?"}]
        request = {"model": MODEL_NAME, "tools": TOOLS, "temperature": 0, "max_tokens": 600}
        usage = {"stream_options": {"include_usage": True}}
        with client.chat.completions.stream(messages=messages, **request, **usage) as stream:
            first = stream.get_final_completion()
        print(first.choices[0].message)
        [call] = first.choices[0].message.tool_calls
        assert first.choices[0].finish_reason == "tool_calls"
        assert json.loads(call.function.arguments) == {"city": "Paris"}

        result = {"role": "tool", "tool_call_id": call.id, "content": "Hail, and 17 degrees."}
        messages += [first.choices[0].message.model_dump(), result]
        second = client.chat.completions.create(messages=messages, **request)
    print(second.choices[0].message)
    assert second.choices[0].finish_reason == "stop"
    assert "17" in second.choices[0].message.content
    return first, second


def test_a_model_whose_template_knows_no_tools_finishes_a_tool_loop():
    tool_loop(REAL_MODEL, "float32")


def test_granite_finishes_a_tool_loop_in_its_own_format():
    tool_loop("ibm-granite/granite-3.1-1b-a400m-instruct", "bfloat16")


def test_smollm3_thinks_and_finishes_a_tool_loop():
    """It downloads 6 GB, and needs 7 GB of memory."""
    first, second = tool_loop("HuggingFaceTB/SmolLM3-3B", "bfloat16")
    assert "Paris" in first.choices[0].message.reasoning
    assert (
        0 < first.usage.completion_tokens_details.reasoning_tokens < first.usage.completion_tokens
    )
    for turn in (first, second):
        assert "think>" not in (turn.choices[0].message.content or "")
