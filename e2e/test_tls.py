"""The API port's certificate comes from a Secret, and follows it without a restart."""

import json
from contextlib import suppress

import httpx
import pytest

from e2e.support.cluster import run, until
from e2e.support.fleet import NAME, name_of
from tests.support.certificates import write_certificate


def issue(fleet, folder):
    trust = write_certificate(folder)
    files = {name: (folder / name).read_text() for name in ("tls.crt", "tls.key")}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "api-tls"}}
    secret |= {"type": "kubernetes.io/tls", "stringData": files}
    fleet.kubectl("apply", "--filename=-", stdin=json.dumps(secret))
    trust.check_hostname = False  # The tests reach the Service by its address.
    return trust


def is_served(fleet, trust):
    url = fleet.url.replace("http:", "https:")
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", verify=trust, timeout=2, trust_env=False).is_success


@pytest.mark.cluster_ip
def test_a_renewed_certificate_is_served_by_the_same_pod_and_commands_reach_it(fresh, tmp_path):
    trust = issue(fresh, tmp_path)
    fresh.apply(coordinator={"replicas": 1, "tlsSecretRef": {"name": "api-tls"}})
    fresh.wait_for("Ready")
    assert fresh.status()["endpoint"] == f"https://{NAME}.{fresh.namespace}.svc:8000"
    until(lambda: is_served(fresh, trust), "the Service to answer with the certificate")

    lives, renewed = fresh.lives(), issue(fresh, tmp_path)
    # A change to the pod makes the kubelet update its volumes now, and not within a minute or two.
    fresh.kubectl("annotate", "pod", name_of(fresh.pods("coordinator")[0]), "renewed=yes")
    until(lambda: is_served(fresh, renewed), "the renewed certificate")
    assert fresh.lives() == lives

    load = ["--requests", "2", "--prompt-tokens", "8", "--output-tokens", "2", "--concurrency", "1"]
    run("pdcluster", "bench", NAME, "--namespace", fresh.namespace, *load)
