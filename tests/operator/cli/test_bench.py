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
        ["--speed", "2"],
        ["--scale", "0.5"],
        ["--trace", "/no/such/trace.csv"],
        ["--plot", "/no/such/folder/p.svg"],
        ["--url", "127.0.0.1:1"],
        ["--url", "http://127.0.0.1:1", "chat"],
    ],
)
def test_a_bad_option_is_named_before_any_request(server, arguments):
    result = run("--url", server.url, *arguments)
    assert (result.exit_code, server.asked) == (2, [])
    assert arguments[0] in Text.from_ansi(result.stderr).plain


@pytest.fixture
def trace(tmp_path):
    lines = [(0, 1030, 8, [0, 1, 2]), (400, 700, 4, [0, 3]), (400, 20, 0, [4])]
    keys = "timestamp", "input_length", "output_length", "hash_ids"
    path = tmp_path / "recorded.jsonl"
    path.write_text("\n".join(json.dumps(dict(zip(keys, line, strict=True))) for line in lines))
    return path


def test_a_trace_is_replayed_at_each_speed_with_its_lengths_and_shared_prefixes(server, trace):
    options = ["--speed", 2, "--speed", 100, "--scale", 0.5, "--longest-gap-ms", 60_000]
    result = run("--url", server.url, "--trace", trace, *options, "-o", "json")
    report = json.loads(result.stdout)
    assert [(one["speed"], one["endings"]) for one in report["runs"]] == [
        (2, {"ok": 3}),
        (100, {"ok": 3}),
    ]
    assert report["runs"][0]["seconds"] > 0.1 and "2x speed, over 0 s" in result.stderr
    assert (report["workload"]["trace"], report["objective"]["longestGapMs"]) == (
        trace.name,
        60_000,
    )

    bodies = sorted((body for _, _, body in server.asked[1:]), key=lambda body: -body["max_tokens"])
    lengths = [(len(body["prompt"]), body["max_tokens"]) for body in bodies[::2]]
    assert lengths == [(515, 4), (350, 2), (10, 1)]
    long, long_again, short = (body["prompt"] for body in bodies[:3])
    assert long[:256] == short[:256] != long_again[:256] and long[256:350] != short[256:]


def test_the_first_requests_of_a_trace_are_sent_and_a_refused_one_is_not_good(server, trace):
    server.refused = {3}
    limits = ["--first-token-ms", 60_000, "--per-token-ms", 60_000]
    result = run("--url", server.url, "--trace", trace, "--requests", 2, "--speed", 100, *limits)
    assert (result.exit_code, len(server.asked)) == (1, 3)
    assert "recorded.jsonl" in result.stdout and "50.0%" in result.stdout


@pytest.mark.parametrize(
    "arguments",
    [["--rate", 1], ["-c", 1], ["--prompt-tokens", 5], ["--speed", 0], ["--scale", "nan"], []],
)
def test_a_bad_trace_or_an_option_that_it_would_ignore_is_refused(server, trace, arguments):
    if not arguments:
        trace.write_text("{}")
    result = run("--url", server.url, "--trace", trace, *arguments)
    assert (result.exit_code, server.asked) == (2, [])
