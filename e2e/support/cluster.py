"""The Kubernetes under test: whichever one the kubeconfig names, with the chart installed.

Changes go through kubectl and helm, as a user's would. Polling goes through `kubectl proxy`, which
costs far less.
"""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

CHECKOUT = Path(__file__).resolve().parents[2]
CHART = CHECKOUT / "charts/pdcluster"
SCRIPTS = CHECKOUT / "e2e/cluster"
RELEASE, SYSTEM, OPERATOR = "pdcluster", "pdcluster-system", "pdcluster-operator"
PATIENCE_SECONDS = 300

KIND = os.environ.get("E2E_CLUSTER")
"""`own` or `kind` under e2e/run. In any other cluster, the tests cannot reach into nodes."""


def run(*command, stdin=None, check=True):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
    assert done.returncode == 0 or not check, f"{command}:\n{done.stdout}{done.stderr}"
    return done


def until(condition, what, seconds=PATIENCE_SECONDS):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.25)
    return value


class Cluster:
    def __init__(self, api_url):
        self.api_url = api_url
        self.api = httpx.Client(base_url=api_url, timeout=60, trust_env=False)

    def get(self, path, **query):
        """None if there is no such object."""
        response = self.api.get(path, params=query)
        return None if response.status_code == 404 else response.raise_for_status().json()

    def nodes(self):
        nodes = self.get("/api/v1/nodes", labelSelector="!node-role.kubernetes.io/control-plane")
        return sorted(node["metadata"]["name"] for node in nodes["items"])

    def on_node(self, node, *command):
        prefix = {"own": [SCRIPTS / "in.sh", "-b"], "kind": ["docker", "exec"]}[KIND]
        return run(*prefix, node, *command)

    @contextmanager
    def cordoned(self, node):
        run("kubectl", "cordon", node)
        try:
            yield
        finally:
            run("kubectl", "uncordon", node)

    @contextmanager
    def tainted(self, node):
        """Keeps new pods off the node. A cordon would also move the workers that are alone there."""
        run("kubectl", "taint", "node", node, "e2e=closed:NoSchedule")
        try:
            yield
        finally:
            run("kubectl", "taint", "node", node, "e2e-")

    def operators(self):
        selector = "app.kubernetes.io/component=operator"
        return self.get(f"/api/v1/namespaces/{SYSTEM}/pods", labelSelector=selector)["items"]

    def cpu_image(self):
        arguments = self.operators()[0]["spec"]["containers"][0]["args"]
        return next(a for a in arguments if a.startswith("--cpu-image=")).partition("=")[2]

    def lease_holder(self):
        lease = self.get(f"/apis/coordination.k8s.io/v1/namespaces/{SYSTEM}/leases/{OPERATOR}")
        return lease and lease["spec"].get("holderIdentity")

    def active_operator(self):
        def find():
            name = (self.lease_holder() or "").rpartition("_")[0]
            pods = (pod for pod in self.operators() if "deletionTimestamp" not in pod["metadata"])
            return next((pod for pod in pods if pod["metadata"]["name"] == name), None)

        return until(find, "an operator to hold the Lease")

    @contextmanager
    def operator_down(self):
        def scale(replicas):
            patch = json.dumps({"spec": {"replicas": replicas}})
            # As Helm, so that its next upgrade finds no other owner of the field.
            flags = ["--namespace", SYSTEM, "--field-manager=helm", "--patch", patch]
            run("kubectl", "patch", "deployment", OPERATOR, *flags)

        scale(0)
        try:
            until(lambda: not self.operators(), "the operators to exit")
            yield
        finally:
            scale(2)
        self.active_operator()

    def upgrade(self, chart, *flags):
        flags = ["--namespace", SYSTEM, "--reuse-values", "--wait", "--timeout=5m", *flags]
        run("helm", "upgrade", RELEASE, chart, *flags)
        until(lambda: len(self.operators()) == 2, "the old operators to exit")
        self.active_operator()


@contextmanager
def connect():
    with subprocess.Popen(
        ["kubectl", "proxy", "--port=0"], stdout=subprocess.PIPE, text=True
    ) as proxy:
        try:
            greeting = proxy.stdout.readline()
            assert greeting, "kubectl proxy did not start; is KUBECONFIG set?"
            cluster = Cluster(f"http://{greeting.split()[-1]}")
            with cluster.api:
                yield cluster
        finally:
            proxy.terminate()
