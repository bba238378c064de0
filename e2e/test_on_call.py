"""Two clusters of two coordinators each, as the dashboard and the CLI show them through trouble."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from e2e.support.browser import chromium, opened
from e2e.support.cluster import OPERATOR, SYSTEM, run, until
from e2e.support.fleet import NAME, lives_of, name_of, namespace
from e2e.support.traffic import assert_serves


@pytest.fixture(scope="module")
def fleets(cluster):
    with namespace(cluster) as first, namespace(cluster) as second:
        for fleet in first, second:
            fleet.apply()
        for fleet in first, second:
            fleet.wait_for("Ready")
        yield first, second


@contextmanager
def dashboard():
    command = ["kubectl", "port-forward", "--namespace", SYSTEM, f"service/{OPERATOR}", ":8002"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
        try:
            origin = "http://" + re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())[0]
            with chromium() as browser, opened(browser, origin) as page:
                yield page
        finally:
            forward.terminate()


def pdcluster(fleet, *words, check=True):
    return run("kubectl", "pdcluster", *words, "--namespace", fleet.namespace, check=check)


def health(fleet):
    return json.loads(pdcluster(fleet, "status", NAME, "-o", "json").stdout)["health"]


def test_a_frozen_coordinator_degrades_its_own_cluster_wherever_one_looks(fleets):
    sick, well = fleets
    pod = name_of(sick.pods("coordinator")[0])
    pid = json.loads(sick.admin("/admin/fleet")[0])["pid"]
    with dashboard() as page:
        line, other = (page.locator(".clusters li", has_text=f.namespace) for f in fleets)
        expect(line.locator(".verdict")).to_have_text("Ready")
        sick.send(pod, signal.SIGSTOP, [pid])
        try:
            expect(line.locator(".verdict")).to_have_text("Degraded")
            expect(other.locator(".verdict")).to_have_text("Ready")
            line.get_by_role("link").click()
            expect(page.locator(".title .verdict")).to_have_text("Degraded")
            expect(page.locator(".cause")).to_contain_text(f"{pod} does not answer")
            expect(page.locator(".coordinators .badge")).to_have_text(["Silent", "Ready"])
            expect(page.locator(".requests .silent")).to_contain_text("A coordinator does not")
            listing = run("kubectl", "pdcluster", "status", "-A").stdout.splitlines()
            states = {row.split()[0]: row.split()[2] for row in listing}
            assert (states[sick.namespace], states[well.namespace]) == ("Degraded", "Ready")
        finally:
            sick.send(pod, signal.SIGCONT, [pid])
        expect(page.locator(".title .verdict")).to_have_text("Ready")


def test_a_failed_rollout_is_undone_and_a_restart_replaces_every_pod(fleets):
    fleet = fleets[1]
    lives = fleet.lives()
    fleet.patch(decode={"tensorParallel": 7, "resources": {"requests": {"cpu": "100m"}}})
    failed = pdcluster(fleet, "rollout", "status", NAME, "--timeout", "120", check=False)
    assert (failed.returncode, "has failed (InvalidTopology)" in failed.stderr) == (1, True)
    for action in "undo", "restart":
        pdcluster(fleet, "rollout", action, NAME)
        assert (
            "has rolled out"
            in pdcluster(fleet, "rollout", "status", NAME, "--timeout", "280").stdout
        )
        staying = lives_of(
            pod for pod in fleet.pods() if "deletionTimestamp" not in pod["metadata"]
        )
        assert lives & staying == (lives if action == "undo" else set())
    fleet.wait_until_reachable()
    assert_serves(fleet)


def test_with_the_operator_down_a_fleet_that_lost_its_decode_pod_is_not_ready(cluster, fleets):
    fleet = fleets[0]
    with cluster.operator_down():
        until(lambda: health(fleet)["state"] == "Ready", "the coordinators to confirm it")
        fleet.kubectl("delete", "pod", name_of(fleet.pods("decode")[0]))
        assert fleet.condition("Ready")["status"] == "True"
        shown = pdcluster(fleet, "status", NAME).stdout
        assert "Unavailable" in shown.splitlines()[0] and "no decode worker is ready" in shown
        assert re.search(rf"^{NAME}-decode-0 +Lost", shown, re.MULTILINE)
