"""Downloads, by the real Hugging Face client, from a stand-in for the Hub on loopback."""

import fcntl
import hashlib
import json
import logging
import os
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from pd_engine.checkpoint import hub as downloads
from tests.engine.model.test_config import LLAMA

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
        files = self.server.files
        if path[0] == "api" and self.server.refusals:
            self.server.refused_at = time.monotonic()
            return self.server.refusals.pop(0)
        self.server.waited = self.server.waited or time.monotonic() - self.server.refused_at
        match path:
            case ["api", "models", "org", "model" | "gated", "tree", _]:
                tree = [
                    {"type": "file", "path": n, "size": len(files[n]), "oid": oid(n)} for n in files
                ]
                return 200, {}, json.dumps(tree).encode()
            case ["api", "models", "org", "model" | "gated", "revision", revision]:
                if revision not in ("main", COMMIT):
                    return 404, {"X-Error-Code": "RevisionNotFound"}, b""
                siblings = [{"rfilename": name} for name in files]
                return (
                    200,
                    {},
                    json.dumps({"id": "m", "sha": COMMIT, "siblings": siblings}).encode(),
                )
            case ["org", "gated", "resolve", *_]:
                return 403, {"X-Error-Code": "GatedRepo"}, b""
            case ["org", "model", "resolve", _, name] if name not in files:
                return 404, self.server.missing_headers, b""
            case ["org", "model", "resolve", _, name]:
                self.server.asked.add(name)
                return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{oid(name)}"'}, files[name]
        return 404, {"X-Error-Code": "RepoNotFound"}, b""

    def log_message(self, *_):
        pass


def oid(name):
    return hashlib.sha1(name.encode()).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.files = set(), dict(FILES)
        server.missing_headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        server.refusals, server.refused_at, server.waited = [], 0, None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def run(*arguments, script=FETCH, **variables):
        """The client reads its endpoint as it is imported, so each run is a process."""
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        inherited = {name: value for name, value in os.environ.items() if "HF_" not in name}
        command = [sys.executable, "-c", script, *arguments]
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


def test_a_single_file_wins_over_an_index_even_if_that_is_cached(hub, fetch):
    hub.missing_headers = {}  # as a mirror answers
    assert fetch("org/model") == FETCHED
    hub.files["model.safetensors"] = b"new"
    assert fetch("org/model") == f"{COMMIT} config.json tokenizer.json new"


def test_a_quantization_that_is_not_implemented_is_refused_before_any_weights_are_fetched(
    hub, fetch
):
    hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'
    hub.files["config.json"] = json.dumps(LLAMA).encode()
    # A rank reads the config in the same way before it asks for the weights.
    script = FETCH.replace("    print(found", "    parse_config(found.config())\n    print(found")
    said = fetch("org/model", script=f"from pd_engine.models.config import parse_config{script}")
    assert 'hf_quant_config.json: quantization.quant_algo = "W4A8_AWQ" is not' in said
    assert not any(name.endswith(".safetensors") for name in hub.asked)


def test_inspect_fetches_only_the_config(hub, fetch):
    hub.files["config.json"] = json.dumps(LLAMA).encode()
    script = "from pd_engine.main import main; main()"
    assert "org/model can be served" in fetch("inspect", "org/model", script=script)
    assert hub.asked == {"config.json"}


def test_a_rate_limit_is_waited_out_as_the_hub_says(hub, fetch):
    hub.refusals = [(429, {"Retry-After": "2"}, b"")]
    assert fetch("org/model") == FETCHED
    assert hub.waited >= 2

    hub.refusals = [(429, {"Retry-After": "3600"}, b"")]
    assert fetch("org/model") == FETCHED, "a cached model does not wait"
    hub.refusals = [(429, {"Retry-After": "3600"}, b"")]
    assert "asks for a wait of more than 600 s in all (HTTP 429)" in fetch("org/other")


def test_the_wait_is_told_in_seconds_or_as_a_date_or_else_it_doubles():
    def wait(status, told=None, waited=0):
        response = SimpleNamespace(status_code=status, headers={"Retry-After": told or ""})
        return downloads._seconds_to_wait(response, waited)

    assert (wait(429, "7"), wait(503, "7"), wait(429, "0")) == (7, 7, 1)
    assert 900 < wait(429, formatdate(time.time() + 1000, usegmt=True)) <= 1000
    assert [wait(429, "soon", waited) for waited in (0, 4, 500)] == [1, 4, 60]
    assert wait(503) is wait(404, "7") is None


def test_what_a_killed_download_left_is_removed_and_a_live_one_is_not(fetch, tmp_path):
    blobs = tmp_path / "hub/models--org--model/blobs"
    lock = tmp_path / "hub/.locks/models--org--model/locked.lock"
    blobs.mkdir(parents=True)
    lock.parent.mkdir(parents=True)
    for blob, age in {oid("1.safetensors"): 0, "stale": 100, "locked": 100, "fresh": -900}.items():
        (partial := blobs / f"{blob}.0123abcd.incomplete").write_bytes(b"half")
        os.utime(partial, (time.time() - age,) * 2)
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert fetch("org/model") == FETCHED
    assert {path.name.split(".")[0] for path in blobs.glob("*.incomplete")} == {"locked", "fresh"}


def test_progress_is_a_log_line_every_few_seconds(caplog, monkeypatch):
    now = [0]
    monkeypatch.setattr(downloads, "monotonic", lambda: now[0])
    shares = []
    bar = downloads._progress_bar("it", shares.append)(total=8e6, initial=1e6)
    with caplog.at_level(logging.INFO), bar:
        for now[0] in range(1, 6):
            bar.update(1e6)
    assert caplog.messages == ["Downloading it: 38% of 8 MB", "Downloading it: 62% of 8 MB"]
    assert shares == [0.375, 0.625]


def test_the_two_bars_of_xet_give_one_figure(caplog, monkeypatch):
    from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

    now = [0]
    monkeypatch.setattr(downloads, "monotonic", lambda: now[0])
    bar = downloads._progress_bar("it", lambda _: None)
    reporter = XetDownloadProgressReporter(
        reconstruction_desc="it", total=10**7, log_level=logging.INFO, tqdm_class=bar
    )
    with caplog.at_level(logging.INFO), reporter:
        for received, written in (4, 0), (4, 1), (8, 1), (11, 1), (11, 10):
            now[0] += 2
            report = SimpleNamespace(
                total_bytes=10**7,
                total_bytes_completed=written * 10**6,
                total_transfer_bytes_completed=received * 10**6,
                total_bytes_completion_rate=None,
                total_transfer_bytes_completion_rate=None,
            )
            reporter.update_progress(report)
    assert caplog.messages == [f"Downloading it: {n}% of 10 MB" for n in (40, 40, 80, 100, 100)]
