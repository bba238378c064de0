"""The metrics, the Grafana dashboard's queries and the alerts, on a real Prometheus."""

import json
import math
import os
import re
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from e2e.local.traffic import traffic
from tests.support.fleet_waiting import DEADLINE_SECONDS, until

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "charts/pdcluster/files/alerts.yaml"
ALERT_TESTS = Path(__file__).with_name("alerts.test.yaml")
GRAFANA = json.loads(ALERTS.with_name("grafana-dashboard.json").read_text())
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def promtool(*words, given=None):
    done = subprocess.run(["promtool", *words], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def exposition(url):
    return httpx.get(f"{url}/metrics", timeout=DEADLINE_SECONDS).raise_for_status().text


def families(up):
    text = exposition(up.admin_url) + exposition(up.dashboard_url)
    return set(re.findall(r"^# TYPE (pdcluster_\w+)", text, re.MULTILINE))


@pytest.fixture
def query(up, tmp_path):
    """Asks a Prometheus that scrapes the fleet as if it ran in the namespace `local`."""

    def job(name, url):
        target = {"targets": [url.removeprefix("http://")], "labels": {"namespace": "local"}}
        return {"job_name": name, "static_configs": [target]}

    config = tmp_path / "prometheus.yaml"
    jobs = [
        job("pdcluster-coordinator", up.admin_url),
        job("pdcluster-operator", up.dashboard_url),
    ]
    config.write_text(yaml.safe_dump({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
    server = psutil.Popen(
        [
            "prometheus",
            f"--config.file={config}",
            f"--storage.tsdb.path={tmp_path / 'data'}",
            "--log.level=warn",
            "--web.listen-address=127.0.0.1:0",
        ]
    )
    try:
        (port,) = until(lambda: [c.laddr.port for c in server.net_connections() if not c.raddr])
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=DEADLINE_SECONDS) as client:
            until(lambda: client.get("/-/ready").is_success)

            def values(expression):
                answer = client.post("/api/v1/query", data={"query": expression}).json()
                assert answer["status"] == "success", (expression, answer)
                found = (float(series["value"][1]) for series in answer["data"]["result"])
                return [value for value in found if not math.isnan(value)]

            yield values
    finally:
        server.kill()
        server.wait()


def test_every_query_of_the_grafana_dashboard_returns_data(up, query):
    expressions = [
        target["expr"] for panel in GRAFANA["panels"] for target in panel.get("targets", ())
    ]
    variables = [each["query"] for each in GRAFANA["templating"]["list"] if each["type"] == "query"]
    for variable in variables:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable).groups()
        expressions.append(f'{series} and on ({label}) {{job=~"pdcluster-.*", {label}!=""}}')
    assert len(expressions) > 25
    chosen = {"$namespace": "local", "$cluster": "chat", "$__rate_interval": "1m"}
    empty = {re.sub(r"\$[a-z_]+", lambda m: chosen[m[0]], each) for each in expressions}

    if "pdcluster_operator_replacements_total{" not in exposition(up.dashboard_url):
        os.kill(up.workers("prefill")[0]["pid"], signal.SIGKILL)

    def all_answer():
        empty.difference_update([expression for expression in empty if query(expression)])
        return not empty

    try:
        up.apply({"autoscaling": {"mode": "Recommend"}, "speculation": {"method": "Ngram"}})
        with traffic(up.url, max_tokens=200):
            until(all_answer, every=0.5)
    finally:
        up.apply({"autoscaling": None}, wait=False)
        print("Without data:", *empty, sep="\n")
    assert query('sum(up{job=~"pdcluster-.*"})') == [2]


def test_promtool_passes_both_expositions(up):
    promtool("check", "metrics", given=exposition(up.admin_url))
    promtool("check", "metrics", given=exposition(up.dashboard_url))


def test_every_alert_passes_a_unit_test_in_which_it_fires_and_one_in_which_it_does_not():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", ALERT_TESTS)
    groups = yaml.safe_load(ALERT_TESTS.read_text())["tests"]
    cases = {
        (c["alertname"], "exp_alerts" in c) for group in groups for c in group["alert_rule_test"]
    }
    assert cases == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}


def test_the_alerts_read_only_metrics_that_exist(up):
    assert set(re.findall(r"pdcluster_\w+", ALERTS.read_text())) <= families(up)


def test_every_alert_links_to_its_own_section_of_the_runbook():
    sections = re.findall(r"^## (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert {rule["alert"]: rule["annotations"]["runbook_url"] for rule in RULES} == {
        section: f"docs/runbook.md#{section.lower()}" for section in sections
    }


def test_the_manual_lists_exactly_the_metrics_that_exist(up):
    manual = (ROOT / "docs/metrics.md").read_text()
    assert set(re.findall(r"^\| `(pdcluster_\w+)`", manual, re.MULTILINE)) == families(up)
