import json
import logging

import pytest

from pd_operator import logs


@pytest.fixture
def log(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.delenv("PDCLUSTER_LOG_FORMAT", raising=False)
    monkeypatch.setattr(logging.root, "handlers", [])
    return logging.getLogger("pd_operator.test")


def test_on_a_terminal_a_record_is_one_line_whatever_it_holds(log, capsys):
    logs.configure("operator")
    log.warning("lost %s", "a\nforged line", extra={"cluster": "chat"})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(" operator warning: lost a\\nforged line cluster=chat")


def test_in_a_pod_a_record_is_json_with_its_facts(log, capsys, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes.invalid")
    logs.configure("operator")
    log.info("failed", exc_info=ValueError("why"), extra={"cluster": "chat"})
    record = json.loads(capsys.readouterr().err)
    assert (record["level"], record["message"], record["cluster"]) == ("info", "failed", "chat")
    assert "ValueError: why" in record["exception"]
