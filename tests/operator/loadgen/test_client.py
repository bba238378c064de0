import asyncio

import pytest
from aiohttp import web

from pd_operator.loadgen.client import Client
from pd_operator.loadgen.errors import RunError
from tests.support.scripted_server import DONE, event, piece, serving

LOST = event({"error": {"code": "worker_lost", "message": "decode-0 is gone"}})


def ask(handler, body=None, **options):
    async def run(url):
        async with Client(url, **options) as client:
            return await client.stream(body or {"prompt": "hi"})

    with serving(handler) as url:
        return asyncio.run(run(url))


def streaming(*parts, then=None):
    async def handler(request):
        response = web.StreamResponse(headers={"x-request-id": "r-1"})
        await response.prepare(request)
        for part in parts:
            await response.write(part)
            await asyncio.sleep(0.001)
        if then == "silence":
            await asyncio.Event().wait()
        if then == "reset":
            request.transport.abort()
        return response

    return handler


def test_events_split_at_every_byte_are_put_together():
    usage = event({"choices": [], "usage": {"completion_tokens": 3}})
    stream = b": ping\r\n\r\n" + piece("é", token_ids=[7]) + piece("🙂", "length", token_ids=[8, 9])
    stream += usage + DONE
    answer = ask(streaming(*(bytes([byte]) for byte in stream)))
    assert (answer.code, answer.text, answer.tokens) == ("ok", "é🙂", [7, 8, 9])
    assert (len(answer.arrivals), answer.output_tokens, answer.request_id) == (2, 3, "r-1")


def test_a_chat_role_header_is_not_a_first_token():
    role = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
    word = event({"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]})
    answer = ask(streaming(role, word, DONE), {"messages": []})
    assert (answer.code, answer.text, len(answer.arrivals)) == ("ok", "Hi", 1)


@pytest.mark.parametrize(
    ("parts", "then", "code"),
    [
        ([piece("a"), LOST, DONE], None, "worker_lost"),
        ([piece("a"), DONE], None, "disconnected"),
        ([piece("a")], "reset", "disconnected"),
        ([piece("a", "length"), piece("", "length"), DONE], None, "second_ending"),
        ([piece("a", "length"), LOST, DONE], None, "second_ending"),
        ([LOST, piece("b"), DONE], None, "second_ending"),
        ([b"data: {oops\n\n"], None, "malformed"),
        ([b"data: [1]\n\n"], None, "malformed"),
        ([piece("a")], "silence", "hang"),
        ([piece("a", "length"), DONE], "silence", "hang"),
    ],
)
def test_each_way_for_a_stream_to_end_has_its_code(parts, then, code):
    patience = 0.2 if then == "silence" else 60
    assert ask(streaming(*parts, then=then), patience_seconds=patience).code == code


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        ('{"error": {"code": "overloaded", "message": "full"}}', "overloaded", "full"),
        ('{"error": {"code": 429, "message": "full"}}', "http_429", "full"),
        ('{"error": "full"}', "http_429", "full"),
        ("<html>", "http_429", "Too Many Requests"),
        ("", "http_429", "Too Many Requests"),
    ],
)
def test_a_refusal_keeps_the_servers_own_words(text, code, message):
    async def handler(_):
        return web.Response(status=429, text=text)

    answer = ask(handler)
    assert (answer.code, answer.message) == (code, message)


@pytest.mark.parametrize(
    ("text", "cause"), [('{"data": []}', "lists no model"), ("<html>", "did not answer in JSON")]
)
def test_a_server_without_a_model_is_named(text, cause):
    async def handler(_):
        return web.Response(text=text)

    async def run(url):
        async with Client(url) as client:
            await client.choose_model()

    with serving(handler) as url, pytest.raises(RunError, match=f"{url}.* {cause}"):
        asyncio.run(run(url))
