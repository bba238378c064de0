"""`pdcluster operator` refuses a bad start in one line."""

import json
import socket

import pytest
import typer
from typer.testing import CliRunner

from pd_operator import logs
from pd_operator.cli.operator import operator


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setattr(logs, "configure", lambda process: None)  # it would take pytest's handlers
    app = typer.Typer()
    app.command()(operator)
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize("flag", ["--namespace=Team A", "--lease=no-slash"])
def test_a_bad_option_is_named(start, flag):
    result = start(flag)
    assert result.exit_code == 2 and flag.partition("=")[2] in result.output


@pytest.mark.parametrize("text", [None, "", "clusters: [", "just words"])
def test_without_a_usable_kubeconfig_it_says_what_to_set(start, tmp_path, text):
    if text is not None:
        (tmp_path / "kubeconfig").write_text(text)
    result = start()
    assert result.exit_code == 1 and "set KUBECONFIG" in result.output


def test_a_server_that_is_not_there_is_named(start, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        kubeconfig = {
            "clusters": [{"name": "a", "cluster": {"server": f"http://{address}"}}],
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "current-context": "a",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
        result = start()
    assert result.exit_code == 1 and address in result.output
