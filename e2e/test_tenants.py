"""The tenants come from a Secret, and follow it without a restart."""

import json

import httpx

from e2e.support.cluster import until
from e2e.support.fleet import name_of


def store(fleet, key):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tenants"}}
    secret |= {"stringData": {"teams": json.dumps([{"name": "search", "key": key}])}}
    fleet.kubectl("apply", "--filename=-", stdin=json.dumps(secret))


def status_with(fleet, key):
    headers = {"x-api-key": key}
    return httpx.get(f"{fleet.url}/v1/models", headers=headers, trust_env=False).status_code


def test_a_changed_key_is_followed_by_the_same_pod(fresh):
    store(fresh, "first-key")
    reference = {"name": "tenants", "key": "teams"}
    fresh.apply(coordinator={"replicas": 1, "tenantsSecretRef": reference})
    fresh.wait_for("Ready")
    fresh.wait_until_reachable()
    assert [status_with(fresh, key) for key in ("first-key", "second-key")] == [200, 401]

    lives = fresh.lives()
    store(fresh, "second-key")
    # A change to the pod makes the kubelet update its volumes now, and not within a minute or two.
    fresh.kubectl("annotate", "pod", name_of(fresh.pods("coordinator")[0]), "changed=yes")
    until(lambda: status_with(fresh, "second-key") == 200, "the new key")
    assert status_with(fresh, "first-key") == 401
    assert fresh.lives() == lives
