"""What quotas, taints, host networks, meshes and gang schedulers need of the pods."""

from pathlib import Path

import pytest
import yaml

from pd_operator.api.manifest import parse_spec
from pd_operator.api.status import PDClusterStatus
from pd_operator.kube import kinds
from pd_operator.kube.build import gang, network
from pd_operator.kube.build.owner import HTTP_PORT, Owner
from pd_operator.kube.build.template_check import template_faults
from pd_operator.kube.poller import admin_url
from pd_operator.plan.blueprint import Blueprint
from tests.operator.kube.test_pods import (
    GPU,
    OWNER,
    coordinator_of,
    engine,
    pods_of,
    spec_of,
    with_engine,
)

TWO_PODS = {"tensorParallel": 4, "podsPerReplica": 2}
GROUP = "chat-decode-0-9f2c41d7"


@pytest.mark.parametrize(
    ("pool", "requests"),
    [
        ({}, {"cpu": "250m", "memory": "1Gi"}),
        (TWO_PODS, {"cpu": "500m", "memory": "2Gi"}),
        ({"resources": {"requests": {"cpu": 0}}}, {"cpu": 0, "memory": "1Gi"}),
        ({"resources": {"limits": {"memory": "600Mi"}}}, {"cpu": "250m"}),
        ({"template": with_engine(resources={"limits": {"cpu": "100m"}})}, {"memory": "1Gi"}),
        ({"template": {"spec": {"resources": {"requests": {"cpu": 1, "memory": "9Gi"}}}}}, None),
    ],
)
def test_a_pod_requests_whatever_the_spec_leaves_open(pool, requests):
    assert engine(pods_of(pool)[0])["resources"].get("requests") == requests
    assert engine(coordinator_of())["resources"]["requests"].keys() == {"cpu", "memory"}


def test_a_pools_workers_prefer_different_nodes_unless_the_template_says_otherwise():
    (pod,) = pods_of()
    (spread,) = pod["spec"]["topologySpreadConstraints"]
    assert spread["labelSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert spread["whenUnsatisfiable"] == "ScheduleAnyway"
    for theirs in [], [{"topologyKey": spread["topologyKey"], "maxSkew": 3}]:
        (pod,) = pods_of({"template": {"spec": {"topologySpreadConstraints": theirs}}})
        assert pod["spec"]["topologySpreadConstraints"] == theirs


@pytest.mark.parametrize("key", ["dedicated", GPU])
def test_a_toleration_in_the_template_keeps_that_of_the_gpu(key):
    theirs = {"key": key, "value": "a"}
    (pod,) = pods_of({"device": "Cuda", "template": {"spec": {"tolerations": [theirs]}}})
    tolerations = pod["spec"]["tolerations"]
    assert theirs in tolerations and [each["key"] for each in tolerations].count(GPU) == 1


@pytest.mark.parametrize("policy", [None, "None"])
def test_a_pod_on_the_host_network_still_resolves_the_fleets_services(policy):
    section = {"template": {"spec": {"hostNetwork": True, "dnsPolicy": policy}}}
    for pod in pods_of(section)[0], coordinator_of(coordinator=section):
        assert pod["spec"]["dnsPolicy"] == (policy or "ClusterFirstWithHostNet")
    assert "dnsPolicy" not in pods_of()[0]["spec"]


def test_an_http_probe_in_the_template_takes_the_place_of_the_tcp_one():
    (pod,) = pods_of({"template": with_engine(readinessProbe={"httpGet": {"port": 8005}})})
    probe = engine(pod)["readinessProbe"]
    assert "tcpSocket" not in probe and probe["httpGet"] and probe["periodSeconds"]


def test_a_coordinators_ipv6_address_is_bracketed():
    assert admin_url({"status": {"podIP": "fd00::7"}}) == "http://[fd00::7]:8001"


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        (
            {"spec": {"nodeSelectr": {}}},
            ".spec.nodeSelectr: unknown field; did you mean nodeSelector?",
        ),
        ({"spec": {"node_selector": {}}}, ".spec.node_selector: unknown field"),
        ({"spec": {"tolerations": [{"efect": "a"}]}}, ".spec.tolerations[0].efect: unknown field"),
        (
            {"spec": {"nodeSelector": {"spot": True}}},
            ".spec.nodeSelector.spot: True is not a string",
        ),
        ({"spec": {"volumes": "none"}}, ".spec.volumes: 'none' is not a list"),
        (
            with_engine(resources={"limit": {}}),
            ".spec.containers[0].resources.limit: unknown field",
        ),
        (with_engine(**{"$patch": "delete"}), ": it must keep the container named engine"),
    ],
)
@pytest.mark.parametrize("section", ["prefill", "coordinator"])
def test_validation_names_a_mistake_in_a_template(section, template, fault):
    (said,) = template_faults(spec_of(**{section: {"template": template}}))
    assert said.startswith(f"spec.{section}.template{fault}")


def test_validation_accepts_patch_directives_and_all_that_the_operator_itself_builds():
    patch = with_engine(env=[{"$patch": "replace"}], resources={"limits": {"cpu": 2}}, args=None)
    built = pods_of(TWO_PODS | {"workerTopologyKey": "rack"}, suspect_nodes=["a"])[0]
    spec = spec_of(
        prefill={"template": patch},
        decode={"template": built},
        coordinator={"template": coordinator_of()},
    )
    assert template_faults(spec) == []


def test_kueue_gets_a_serving_group_for_each_worker():
    for pod in pods_of(TWO_PODS, scheduling={"gang": "Kueue", "queue": "team"}):
        marks = pod["metadata"]["labels"] | pod["metadata"]["annotations"]
        assert {key.partition("/")[2]: marks[key] for key in marks if "kueue" in key} == {
            "queue-name": "team",
            "pod-group-name": GROUP,
            "pod-group-total-count": "2",
            "pod-group-serving": "true",
        }
        assert gang.pod_group(OWNER, pod) is None


def test_volcano_gets_the_queue_and_the_priority_in_its_group():
    pool = TWO_PODS | {"template": {"spec": {"priorityClassName": "high"}}}
    for pod in pods_of(pool, scheduling={"gang": "Volcano"}):
        kind, group = gang.pod_group(OWNER, pod)
        assert (kind, pod["spec"]["schedulerName"]) == (kinds.VOLCANO_GROUP, "volcano")
        assert group["spec"] == {"minMember": 2, "queue": "default", "priorityClassName": "high"}
        assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == GROUP


def test_a_group_that_a_template_names_is_not_the_operators():
    template = {"metadata": {"labels": {"scheduling.x-k8s.io/pod-group": "theirs"}}}
    assert gang.pod_group(OWNER, pods_of({"template": template})[0]) is None


def test_only_scheduling_that_has_an_effect_rolls_the_workers():
    def revision(**scheduling):
        return Blueprint.of(spec_of(scheduling=scheduling), "decode", PDClusterStatus()).revision

    assert revision() == revision(gang="None", queue="a") != revision(gang="Coscheduling")
    assert revision(gang="Kueue") != revision(gang="Kueue", queue="a")


def test_the_gateway_examples_point_at_the_coordinators_api():
    files = sorted((Path(__file__).parents[3] / "examples/gateway").glob("*.yaml"))
    objects = [body for file in files for body in yaml.safe_load_all(file.read_text())]
    named = {(body["kind"], body["metadata"]["name"]): body["spec"] for body in objects}
    routes = [spec for (kind, _), spec in named.items() if kind == "HTTPRoute"]
    backends = [each for spec in routes for rule in spec["rules"] for each in rule["backendRefs"]]
    assert len(backends) == 4
    for backend in backends:
        name, cluster = backend["name"], parse_spec(named["PDCluster", backend["name"]])
        service = network.services(Owner("team", name, ""), cluster.coordinator.scheme)[0]["spec"]
        if backend.get("kind") == "InferencePool":
            pool = named["InferencePool", name]
            assert pool["selector"]["matchLabels"] == service["selector"]
            assert pool["targetPorts"] == [{"number": HTTP_PORT}]
        else:
            assert backend["port"] == service["ports"][0]["port"]
