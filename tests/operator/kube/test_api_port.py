"""TLS, CORS and keep-alive, from the spec to the coordinator's settings."""

import pytest

from pd_engine.main import parser
from pd_engine.settings import CoordinatorSettings, from_environment
from pd_operator.api.manifest import ManifestError, parse_spec
from pd_operator.kube.build.coordinator import coordinator_deployment, coordinator_revision
from pd_operator.kube.build.network import services
from pd_operator.kube.build.owner import Owner
from pd_operator.kube.children import covers

OWNER = Owner("team", "chat", "uid-1")
TLS = {"tlsSecretRef": {"name": "api-tls"}}


def spec_of(coordinator):
    return parse_spec({"model": {"name": "org/model"}, "coordinator": coordinator})


def built(coordinator):
    deployment = coordinator_deployment(OWNER, spec_of(coordinator), "engine:cpu", "key")
    pod = deployment["spec"]["template"]["spec"]
    (engine,) = pod["containers"]
    literals = {item["name"]: item["value"] for item in engine["env"] if "value" in item}
    return pod, engine, from_environment(CoordinatorSettings, literals)


def test_the_certificate_is_mounted_so_that_it_follows_its_secret_and_probes_stay_plain():
    pod, engine, settings = built(TLS)
    (volume,) = (v for v in pod["volumes"] if v.get("secret") == {"secretName": "api-tls"})
    (mount,) = (m for m in engine["volumeMounts"] if m["name"] == volume["name"])
    assert "subPath" not in mount
    files = [f"{mount['mountPath']}/{name}" for name in ("tls.crt", "tls.key")]
    assert [settings.tls_cert_file, settings.tls_key_file] == files
    for probe in ("readinessProbe", "livenessProbe"):
        assert engine[probe]["httpGet"]["port"] == "admin"


def test_the_endpoint_and_the_service_say_whether_the_port_speaks_tls():
    plain, secure = (spec_of(fields).coordinator.scheme for fields in ({}, TLS))
    assert OWNER.endpoint(plain) == "http://chat.team.svc:8000"
    assert OWNER.endpoint(secure) == "https://chat.team.svc:8000"
    assert services(OWNER, secure)[0]["spec"]["ports"][0]["appProtocol"] == "https"
    assert not covers(services(OWNER, secure), services(OWNER, plain))


def test_by_default_the_port_is_plain_closed_to_pages_and_outlasts_googles_balancer():
    _, _, settings = built({})
    assert (settings.tls_cert_file, settings.allowed_origins) == ("", "")
    assert settings.keep_alive_seconds == CoordinatorSettings().keep_alive_seconds > 600


def test_each_field_replaces_the_coordinators():
    variants = [{}, TLS, {"keepAliveSeconds": 75}, {"allowedOrigins": ["*"]}]
    assert len({coordinator_revision(spec_of(each), "key") for each in variants}) == len(variants)


@pytest.mark.parametrize(
    "origin", ["chat.example.com", "https://a.com/", "https://*.a.com", "https://a.com,*", ""]
)
def test_an_origin_that_no_browser_would_send_is_refused(origin):
    with pytest.raises(ManifestError, match=r"allowedOrigins.*an origin in lower case"):
        spec_of({"allowedOrigins": [origin]})


def test_an_engine_that_would_serve_plain_http_in_place_of_tls_cannot_start():
    _, engine, _ = built({"tlsSecretRef": {"name": "certificate"}})
    assert engine["args"] == ["--needs-coordinator.tlsSecretRef"]
    assert parser().parse_args([*engine["command"][1:], *engine["args"]]).program == "coordinator"
