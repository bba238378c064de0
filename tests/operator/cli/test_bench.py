import json
import socket
from xml.etree import ElementTree

import pytest
import typer
from aiohttp import web
from rich.text import Text
from typer.testing import CliRunner

from pd_operator.cli.bench import bench
from tests.support.scripted_server import DONE, event, piece, serving


def run(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, [str(word) for word in arguments], catch_exceptions=False)


class Server:
    """Answers like any OpenAI server, but refuses the requests whose numbers are in `refused`."""

    def __init__(self):
        self.asked, self.refused = [], set()

    async def handle(self, request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "some/model"}]})
        body = await request.json()
        self.asked.append((request.path, request.headers.get("Authorization"), body))
        if len(self.asked) in self.refused:
            return web.json_response(
                {"error": {"code": "overloaded", "message": "full"}}, status=429
            )
        usage = event({"choices": [], "usage": {"completion_tokens": body["max_tokens"]}})
        return web.Response(
            body=piece("a") * body["max_tokens"] + piece("", "length") + usage + DONE
        )


@pytest.fixture
def server():
    server = Server()
    with serving(server.handle) as server.url:
        yield server


def test_each_level_is_reported_as_json_and_plotted(server, tmp_path):
    load = ["--requests", 6, "--output-tokens", 5, "-c", 1, "-c", 3, "--rate", 500]
    result = run("--url", f"{server.url}/v1/", *load, "-o", "json", "--plot", tmp_path / "p.svg")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["model"]) == (0, "some/model")
    assert [one.get("concurrency") or one["rate"] for one in report["runs"]] == [1, 3, 500]
    assert [(one["endings"], one["outputTokens"]) for one in report["runs"]] == [
        ({"ok": 6}, 30)
    ] * 3
    assert len(ElementTree.parse(tmp_path / "p.svg").findall(".//{*}polyline")) == 6
    assert len({tuple(body["prompt"]) for _, _, body in server.asked}) == 1 + 3 * 6


def test_a_plain_chat_server_gets_only_openais_parameters(server):
    options = ["--form", "chat", "--no-ignore-eos", "--api-key", "k", "--model", "other"]
    assert run("--url", server.url, "--requests", 1, *options).exit_code == 0
    path, key, body = server.asked[-1]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer k", "other")
    assert set(body) == {
        "model",
        "messages",
        "max_tokens",
        "temperature",
        "stream",
        "stream_options",
    }


def test_failed_requests_show_in_the_table_and_the_exit_code(server):
    server.refused = {3, 4}
    result = run("--port", server.url.rpartition(":")[2], "--requests", 8)
    assert result.exit_code == 1
    assert "6 ok, 2 overloaded" in result.stdout
    assert "2 requests failed, the first with overloaded: full" in result.stderr


def test_a_server_that_refuses_the_first_request_gets_no_load(server):
    server.refused = {1}
    result = run("--url", server.url)
    assert (result.exit_code, len(server.asked)) == (1, 1)
    assert result.stderr == "error: the first request ended in overloaded: full\n"


def test_a_closed_port_gets_one_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run("--port", closed.getsockname()[1])
    assert result.exit_code == 1
    assert result.stderr.startswith("error: no answer from http://127.0.0.1:")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["--prompt-tokens", "0"],
        ["--prompt-tokens", "many"],
        ["--output-tokens", "9-3"],
        ["--rate", "0"],
        ["--rate", "nan"],
        ["--plot", "/no/such/folder/p.svg"],
        ["--url", "127.0.0.1:1"],
        ["--url", "http://127.0.0.1:1", "chat"],
    ],
)
def test_a_bad_option_is_named_before_any_request(server, arguments):
    result = run("--url", server.url, *arguments)
    assert (result.exit_code, server.asked) == (2, [])
    assert arguments[0] in Text.from_ansi(result.stderr).plain
