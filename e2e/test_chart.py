"""The chart as rendered, and the CRDs as the API server reads them."""

import json

import pytest
import yaml

from e2e.support import foreign_crds
from e2e.support.cluster import CHART, CHECKOUT, run
from pd_operator.api.manifest import parse_spec
from pd_operator.kube import kinds, labels
from tests.compatibility import stored
from tests.support.specs import ACCEPTED, REFUSED


def render(*flags):
    documents = yaml.safe_load_all(run("helm", "template", "test", CHART, *flags).stdout)
    return [document for document in documents if document]


def of_kind(documents, kind):
    return [document for document in documents if document["kind"] == kind]


def submit(cluster, manifest):
    query = {"dryRun": "All", "fieldValidation": "Strict"}
    return cluster.api.post(kinds.CLUSTER.path("default"), params=query, json=manifest)


def test_the_chart_carries_exactly_the_crds_and_keeps_them():
    def crds(*flags):
        return of_kind(render(*flags), "CustomResourceDefinition")

    files = sorted((CHECKOUT / "crds").glob("*.yaml"))
    assert crds("--set=crds.keep=false") == [yaml.safe_load(file.read_text()) for file in files]
    assert [c["metadata"]["annotations"]["helm.sh/resource-policy"] for c in crds()] == ["keep"] * 2
    assert crds("--set=crds.enabled=false") == []


def test_a_registry_goes_before_every_image():
    digest = "sha256:" + "0" * 64
    values = f"image.registry=mirror.example/pd,image.digest={digest},imagePullSecrets[0].name=pull"
    (deployment,) = of_kind(render(f"--set={values},engineImage.cuda=mine:1"), "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert container["image"] == f"mirror.example/pd/pdcluster-operator@{digest}"
    assert f"--cpu-image=mirror.example/pd/pdcluster-engine:{version}-cpu" in container["args"]
    assert "--cuda-image=mine:1" in container["args"]
    assert pod["imagePullSecrets"] == [{"name": "pull"}]


def test_listed_namespaces_get_roles_and_nothing_cluster_wide():
    documents = render("--set=watchNamespaces={a,b}", "--namespace=home")
    assert not of_kind(documents, "ClusterRole") and not of_kind(documents, "ClusterRoleBinding")
    assert {role["metadata"]["namespace"] for role in of_kind(documents, "Role")} == {
        "a",
        "b",
        "home",
    }


def test_the_users_roles_can_be_had_with_listed_namespaces_and_left_out_without():
    def roles(values):
        return len(of_kind(render(f"--set={values}"), "ClusterRole"))

    assert (roles("watchNamespaces={a},userRoles=true"), roles("userRoles=false")) == (2, 1)


def test_crds_that_another_release_owns_do_not_block_an_install():
    said = run("helm", "install", "other", CHART, "--dry-run=server").stdout
    assert "kind: Deployment" in said and "kind: CustomResourceDefinition" not in said
    assert "The CRDs belong to the release pdcluster-system/pdcluster" in said


def test_monitoring_is_added_on_request():
    values = "podMonitor.enabled=true,prometheusRule.enabled=true,grafanaDashboard.enabled=true"
    plain = render()
    added = [document["kind"] for document in render(f"--set={values}") if document not in plain]
    assert sorted(added) == ["ConfigMap", "PodMonitor", "PodMonitor", "PrometheusRule"]


def test_on_request_a_policy_closes_the_operators_port_to_all_but_the_named():
    assert not of_kind(render(), "NetworkPolicy")
    readers = {"namespaceSelector": {"matchLabels": labels.ADMIN_ACCESS}}
    for more in ([], [{"ipBlock": {"cidr": "10.0.0.0/28"}}, {"podSelector": {}}]):
        values = json.dumps({"enabled": True, "from": more})
        documents = render(f"--set-json=networkPolicy={values}")
        (policy,), (deployment,) = (of_kind(documents, k) for k in ("NetworkPolicy", "Deployment"))
        (port,) = deployment["spec"]["template"]["spec"]["containers"][0]["ports"]
        ports = [{"protocol": "TCP", "port": port["containerPort"]}]
        assert policy["spec"] == {
            "podSelector": deployment["spec"]["selector"],
            "policyTypes": ["Ingress"],
            "ingress": [{"ports": ports, "from": [readers, *more]}],
        }
        run("kubectl", "create", "--dry-run=server", "--filename=-", stdin=json.dumps(policy))


@pytest.mark.parametrize(
    "value",
    ["watchNamespace=a", "replicas=two", "image.digest=1234", "networkPolicy.from[0].cidr=a"],
)
def test_a_bad_value_is_refused_by_name(value):
    refusal = run("helm", "template", CHART, f"--set={value}", check=False)
    assert refusal.returncode and value.partition("=")[0].split(".")[-1] in refusal.stderr


def test_the_crds_are_small_enough_for_a_client_side_apply():
    for file in (CHECKOUT / "crds").glob("*.yaml"):
        assert len(json.dumps(yaml.safe_load(file.read_text()))) < 256 * 1024


@pytest.mark.parametrize("case", ACCEPTED)
def test_the_api_server_accepts_what_validate_accepts_with_the_same_defaults(cluster, case):
    answer = submit(cluster, ACCEPTED[case])
    assert answer.is_success, answer.text
    assert parse_spec(answer.json()["spec"]) == parse_spec(ACCEPTED[case]["spec"])


@pytest.mark.parametrize("case", REFUSED)
def test_the_api_server_refuses_what_validate_refuses_for_the_same_field(cluster, case):
    manifest, path = REFUSED[case]
    answer = submit(cluster, manifest)
    assert answer.is_client_error
    assert path in answer.json()["message"]


@pytest.mark.parametrize(
    "file", sorted((CHECKOUT / "examples").glob("*.yaml")), ids=lambda f: f.name
)
def test_the_api_server_accepts_each_example(file):
    run("kubectl", "create", "--dry-run=server", "--filename", file)


def test_the_api_server_accepts_the_examples_for_gateways_and_meshes():
    folders = [f"--filename={CHECKOUT / 'examples' / name}" for name in ("gateway", "mesh")]
    with (
        foreign_crds.installed(foreign_crds.INFERENCE_POOL),
        foreign_crds.installed(foreign_crds.HTTP_ROUTE),
    ):
        run("kubectl", "create", "--dry-run=server", "--validate=strict", *folders)


@pytest.mark.parametrize("release", stored.RELEASES, ids=lambda release: release.name)
def test_the_api_server_accepts_the_objects_of_each_release(cluster, release):
    for record in stored.documents(release / "objects.yaml"):
        body = record["object"]
        body["metadata"]["namespace"] = "default"
        flags = ["--dry-run=server", "--validate=strict", "--filename=-"]
        run("kubectl", "create", *flags, stdin=json.dumps(body))


@pytest.mark.parametrize("release", stored.RELEASES, ids=lambda release: release.name)
def test_each_chart_value_of_each_release_still_has_an_effect(release):
    (values,) = stored.documents(release / "values.yaml")
    leaves = {}
    for key, value in values.items():
        section = isinstance(value, dict)
        leaves |= {f"{key}.{name}": value[name] for name in value} if section else {key: value}
    switches = {path: True for path in leaves if path.endswith(".enabled")}

    def text(settings):
        flags = (f"--set-json={path}={json.dumps(value)}" for path, value in settings.items())
        return run("helm", "template", "test", CHART, *flags).stdout

    plain, changes = text(switches), leaves | dict.fromkeys(switches, False)
    assert [path for path in changes if text(switches | {path: changes[path]}) == plain] == []
