"""A PDCluster in a namespace of its own, which enforces the restricted Pod Security level."""

import json
import secrets
import signal
from contextlib import contextmanager, suppress

import httpx

from e2e.support import models
from e2e.support.cluster import KIND, PATIENCE_SECONDS, run, until
from pd_admin.fleet import FleetView
from pd_operator.api import names
from pd_operator.kube import kinds
from pd_operator.kube.build.merge import merge
from pd_operator.plan.fleet import combine

NAME = "chat"
PATIENT = {"peerSeconds": 90, "transferSeconds": 120, "stallSeconds": 180, "queueSeconds": 240}
"""Where detection is not the point, a busy test machine or a frozen rank must not look dead."""

_READ = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"


def mounting(model):
    """The spec of a patient fleet that serves one of `models`, exactly as the reference would."""
    volume = {"persistentVolumeClaim": {"claimName": "models", "readOnly": True}}
    return {
        "model": {"name": model, "servedNames": [NAME], "dtype": "float32", "volume": volume},
        "timeouts": PATIENT,
    }


def name_of(body):
    return body["metadata"]["name"]


def label(pod, name):
    return pod["metadata"]["labels"][f"{names.GROUP}/{name}"]


def lives_of(pods):
    """It changes when any of the pods is replaced, or any of its containers restarts."""
    return {
        (name_of(pod), status["restartCount"])
        for pod in pods
        for status in pod["status"].get("containerStatuses", [{"restartCount": 0}])
    }


class Fleet:
    def __init__(self, cluster):
        self.cluster = cluster
        self.namespace = f"e2e-{secrets.token_hex(3)}"
        self.user_flags = []
        """Whom to apply, patch and scale as, if not the cluster's administrator."""

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--namespace", self.namespace, *arguments, **options)

    def apply(self, model=models.TINY, **spec):
        manifest = {
            "apiVersion": names.API_VERSION,
            "kind": "PDCluster",
            "metadata": {"name": NAME},
        }
        manifest["spec"] = merge(mounting(model), spec, "spec")
        self.kubectl(*self.user_flags, "apply", "--filename=-", stdin=json.dumps(manifest))

    def patch(self, **spec):
        patch = json.dumps({"spec": spec})
        self.kubectl(*self.user_flags, "patch", "pdc", NAME, "--type=merge", "--patch", patch)

    def scale(self, role, replicas):
        self.kubectl(
            *self.user_flags, "scale", "pdpool", f"{NAME}-{role}", f"--replicas={replicas}"
        )
        until(lambda: self.status()[role]["desiredReplicas"] == replicas, "the new size in status")

    def get(self, kind, name):
        return self.cluster.get(kind.path(self.namespace, name))

    def all(self, kind, selector=f"{names.CLUSTER_LABEL}={NAME}"):
        return self.cluster.get(kind.path(self.namespace), labelSelector=selector)["items"]

    def pods(self, role=None):
        pods = sorted(self.all(kinds.POD), key=name_of)
        return [pod for pod in pods if role in (None, label(pod, "role"))]

    def lives(self, role=None):
        return lives_of(self.pods(role))

    def status(self):
        return self.get(kinds.CLUSTER, NAME).get("status", {})

    def condition(self, kind):
        """Empty until the operator has seen the latest spec."""
        body = self.get(kinds.CLUSTER, NAME)
        for condition in body.get("status", {}).get("conditions", []):
            current = condition["observedGeneration"] == body["metadata"]["generation"]
            if condition["type"] == kind and current:
                return condition
        return {}

    def wait_for(self, kind, status="True", reason=None):
        def holds():
            condition = self.condition(kind)
            matches = condition.get("status") == status and reason in (None, condition["reason"])
            return matches and condition

        return until(holds, f"{kind}={status} {reason or ''}")

    def wait_until_replaced(self, lives, role):
        until(lambda: not lives & self.lives(role), f"the old {role} pods to go")
        until(lambda: self.pods(role) and all(map(is_ready, self.pods(role))), f"new {role} pods")
        self.wait_for("Ready")

    def wait_until_reachable(self):
        """A Service's rules reach the nodes a moment after its pods are ready."""

        def healthy():
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/health", timeout=2, trust_env=False).is_success

        until(healthy, "the Service to answer")

    def changed_since(self, kind, version):
        """The UIDs of all that were created, changed or deleted."""
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": 1}
        lines = self.cluster.api.get(kind.path(self.namespace), params=query).text.splitlines()
        return {json.loads(line)["object"]["metadata"]["uid"] for line in lines}

    def events(self, reason):
        return [event["message"] for event in self.all(kinds.EVENT) if event["reason"] == reason]

    @property
    def url(self):
        """The API's Service. Only e2e/cluster runs the tests where a cluster IP can be reached."""
        if KIND == "own":
            address = self.get(kinds.SERVICE, NAME)["spec"]["clusterIP"]
            return str(httpx.URL(scheme="http", host=address, port=8000))
        return f"{self.cluster.api_url}{kinds.SERVICE.path(self.namespace, NAME)}:http/proxy"

    def admin(self, path):
        """Each coordinator's answer, read from inside, where no NetworkPolicy is in the way."""
        command = ["python", "-S", "-c", _READ, f"http://127.0.0.1:8001{path}"]
        pods = self.pods("coordinator")
        return [self.kubectl("exec", name_of(pod), "--", *command).stdout for pod in pods]

    def workers(self, role=None):
        view = combine(map(FleetView.model_validate_json, self.admin("/admin/fleet")))
        return [w for w in view.workers if role in (None, w.role) and w.state != "Lost"]

    def wait_until_idle(self):
        def idle():
            workers = self.workers()
            return workers and not any(
                w.routes or w.blocks.held or w.blocks.quarantined for w in workers
            )

        until(idle, "every route and block to be released")

    def send(self, pod, number, pids):
        self.kubectl("exec", pod, "--", "sh", "-c", f"kill -{number:d} {' '.join(map(str, pids))}")

    @contextmanager
    def frozen(self, workers):
        """Their ranks stop, while their leaders go on."""
        for worker in workers:
            self.send(worker.pods[0].name, signal.SIGSTOP, worker.rank_pids)
        try:
            yield
        finally:
            for worker in workers:
                self.send(worker.pods[0].name, signal.SIGCONT, worker.rank_pids)

    def diagnose(self):
        selector = f"--selector={names.CLUSTER_LABEL}={NAME}"
        commands = [
            ["get", "pods", "--output=wide"],
            ["get", "pdc", NAME, "--output=jsonpath={.status}"],
            ["get", "events", "--sort-by=.lastTimestamp", "--field-selector=reason!=Pulled"],
            ["logs", selector, "--prefix", "--tail=25", "--ignore-errors", "--max-log-requests=20"],
        ]
        outputs = (self.kubectl("--request-timeout=20s", *c, check=False) for c in commands)
        return "\n".join((output.stdout + output.stderr)[-12000:] for output in outputs)


def is_ready(pod):
    conditions = pod["status"].get("conditions", [])
    return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)


@contextmanager
def namespace(cluster):
    """Yields a Fleet that has yet to be applied."""
    fleet = Fleet(cluster)
    name, enforce = fleet.namespace, {"pod-security.kubernetes.io/enforce": "restricted"}
    storage = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    size = {"storage": "1Gi"}
    volume = {**storage, "capacity": size, "hostPath": {"path": str(models.folder())}}
    volume["claimRef"] = {"namespace": name, "name": "models"}
    claim = {**storage, "volumeName": name, "resources": {"requests": size}}
    items = [
        {"kind": "Namespace", "metadata": {"name": name, "labels": enforce}},
        {"kind": "PersistentVolume", "metadata": {"name": name}, "spec": volume},
        {"kind": "PersistentVolumeClaim", "metadata": {"name": "models"}, "spec": claim},
    ]
    fleet.kubectl(
        "create",
        "--filename=-",
        stdin="\n".join(json.dumps({"apiVersion": "v1", **item}) for item in items),
    )
    try:
        until(
            lambda: cluster.get(f"/api/v1/namespaces/{name}/serviceaccounts/default"), "an account"
        )
        fleet.kubectl("wait", "pvc/models", "--for=jsonpath={.status.phase}=Bound", "--timeout=5m")
        yield fleet
    finally:
        fleet.kubectl("delete", "pdc", "--all", f"--timeout={PATIENCE_SECONDS}s")
        fleet.kubectl(
            "delete", "deployments,pods", "--all", "--force", "--grace-period=0", check=False
        )
        run("kubectl", "delete", f"namespace/{name}", f"persistentvolume/{name}", "--wait=false")
