"""Downloads, by the real Hugging Face client, from a stand-in for the Hub on loopback."""

import hashlib
import json
import logging
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from pd_engine.checkpoint import files

COMMIT = "c0ffee" + "0" * 34
NEEDED = {
    "config.json": b"{}",
    "tokenizer.json": b"{ }",
    "model.safetensors.index.json": b'{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}',
    "1.safetensors": b"one",
    "2.safetensors": b"two",
}
FILES = NEEDED | {"consolidated.safetensors": b"all", "model.bin": b"old", "modeling.py": b"code"}
FETCH = """
import sys
from pd_engine.checkpoint.files import locate
from pd_engine.protocol.errors import FatalError
try:
    found = locate(*sys.argv[1:])
    print(found.commit, *found.assets(), *(path.read_text() for path in found.weights()))
except FatalError as error:
    print(error)
"""
FETCHED = f"{COMMIT} config.json tokenizer.json one two"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status, headers, body = self._answer(urlsplit(self.path).path.strip("/").split("/"))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def _answer(self, path):
        if self.headers.get("Authorization") == "Bearer expired":
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        match path:
            case ["api", "models", "org", "model" | "gated", "tree", _]:
                tree = [
                    {"type": "file", "path": n, "size": len(FILES[n]), "oid": oid(n)} for n in FILES
                ]
                return 200, {}, json.dumps(tree).encode()
            case ["api", "models", "org", "model" | "gated", "revision", revision]:
                if revision not in ("main", COMMIT):
                    return 404, {"X-Error-Code": "RevisionNotFound"}, b""
                siblings = [{"rfilename": name} for name in FILES]
                return (
                    200,
                    {},
                    json.dumps({"id": "m", "sha": COMMIT, "siblings": siblings}).encode(),
                )
            case ["org", "gated", "resolve", *_]:
                return 403, {"X-Error-Code": "GatedRepo"}, b""
            case ["org", "model", "resolve", _, name]:
                self.server.asked.add(name)
                return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{oid(name)}"'}, FILES[name]
        return 404, {"X-Error-Code": "RepoNotFound"}, b""

    def log_message(self, *_):
        pass


def oid(name):
    return hashlib.sha1(FILES[name]).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def run(*arguments, **variables):
        """The client reads its endpoint as it is imported, so each run is a process."""
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        inherited = {name: value for name, value in os.environ.items() if "HF_" not in name}
        command = [sys.executable, "-c", FETCH, *arguments]
        return subprocess.check_output(command, env=inherited | variables, text=True).strip()

    return run


def test_only_the_needed_files_are_fetched_and_the_cache_serves_when_the_hub_is_gone(hub, fetch):
    assert fetch("org/model") == FETCHED
    assert hub.asked == set(NEEDED)

    hub.shutdown()
    hub.server_close()
    assert fetch("org/model") == fetch("org/model", COMMIT) == FETCHED
    assert "org/other is not in the cache, and its download failed" in fetch("org/other")


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        (["org/missing"], {}, "Hugging Face has no such model"),
        (["org/model"], {"HF_TOKEN": "expired"}, "(HTTP 401); check the name or"),
        (["org/gated"], {}, "org/gated is gated"),
        (["org/model", "v9"], {}, "spec.model.revision: org/model has no revision v9"),
        (["not a name"], {}, "neither a folder nor a Hugging Face id"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line(fetch, arguments, variables, words):
    [line] = fetch(*arguments, **variables).splitlines()
    assert line.startswith("ModelLoadFailed: ")
    assert words in line


def test_progress_is_a_log_line_every_few_seconds(caplog, monkeypatch):
    now = [0]
    monkeypatch.setattr(files, "monotonic", lambda: now[0])
    with caplog.at_level(logging.INFO), files._progress_bar("it")(total=8e6, initial=1e6) as bar:
        for now[0] in range(1, 6):
            bar.update(1e6)
    assert caplog.messages == ["Downloading it: 38% of 8 MB", "Downloading it: 62% of 8 MB"]
