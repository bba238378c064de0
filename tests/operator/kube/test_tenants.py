"""Tenants, from the spec to the coordinator's pod, and a broken file's way back into the status."""

from pd_engine.main import parser
from pd_operator.kube.build.coordinator import coordinator_revision
from pd_operator.presentation.health import Evidence, health
from tests.operator.kube.test_api_port import built, spec_of
from tests.support.world import World

TENANTS = {"tenantsSecretRef": {"name": "teams", "key": "list"}}


def test_the_file_follows_its_secret_and_only_an_engine_that_reads_it_can_start():
    pod, engine, settings = built(TENANTS)
    (volume,) = (v for v in pod["volumes"] if v.get("secret", {}).get("secretName") == "teams")
    (mount,) = (m for m in engine["volumeMounts"] if m["name"] == volume["name"])
    (item,) = volume["secret"]["items"]
    assert "subPath" not in mount
    assert (item["key"], settings.tenants_file) == ("list", f"{mount['mountPath']}/{item['path']}")
    assert engine["args"] == ["--needs-coordinator.tenantsSecretRef"]
    assert parser().parse_args([*engine["command"][1:], *engine["args"]]).program == "coordinator"
    assert coordinator_revision(spec_of(TENANTS), "key") != coordinator_revision(spec_of({}), "key")


def test_a_broken_file_is_one_event_and_degrades_a_cluster_that_stays_ready():
    world = World().settle()
    sound = world.fleet
    world.fleet = lambda: sound().model_copy(update={"tenants_problem": "line 2: key is required"})
    world.run(5)
    (event,) = (event for event in world.events if event.type == "Warning")
    assert event.message.endswith("line 2: key is required")
    assert world.status.holds("Ready")
    for summary in (world.health(), health(Evidence(answers={"only": world.fleet()}))):
        assert (summary.state, summary.reason) == ("Degraded", event.reason)
    world.fleet = sound
    world.run(1)
    assert world.health().state == "Ready"
