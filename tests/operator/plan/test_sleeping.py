"""What the operator says of a fleet at zero, and what it tells that fleet's coordinators."""

from pd_admin.fleet import FleetView, RequestCounts
from pd_operator.api.manifest import parse_spec
from pd_operator.dashboard.registry import ClusterRegistry
from pd_operator.dashboard.responses import summary
from pd_operator.kube.build.coordinator import coordinator_revision
from pd_operator.plan.environment import coordinator_environment
from pd_operator.presentation.health import Evidence, health
from tests.support.up import merged
from tests.support.world import World

SLEEPS = {"autoscaling": {"prefill": {"minReplicas": 0}, "decode": {"minReplicas": 0}}}


def at_zero(spec):
    world = World(spec).settle()
    world.pool_replicas = {"prefill": 1, "decode": 1}
    world.run(1)
    world.pool_replicas = {"prefill": 0, "decode": 0}
    return world.settle()


def test_a_sleeping_fleet_is_available_and_then_waking_but_never_broken():
    world = at_zero(SLEEPS)
    awake = world.fleet
    world.fleet = lambda: awake().model_copy(update={"asleep": not awake().can_serve})
    assert (world.pods, world.status.holds("Available")) == ({}, True)
    assert (world.reason("Available"), world.health().state) == ("Asleep", "Asleep")
    world.pool_replicas = {"prefill": 1, "decode": 1}
    world.run(2)
    assert (world.reason("Available"), world.health().state) == ("Waking", "Starting")
    assert world.settle().reason("Available") == "Serving"


def test_the_dashboard_does_not_call_a_sleeping_fleet_down():
    world, registry = at_zero(SLEEPS), ClusterRegistry()
    registry.publish("", "chat", spec=world.stored.spec, status=world.status, coordinators={})
    (cluster,) = registry.clusters.values()
    cluster.gathered = Evidence(answers={"coordinator": FleetView(asleep=True, workers=[])})
    shown = summary(cluster, now=0)
    assert (shown["health"]["state"], shown["bottleneck"]) == ("Asleep", None)


def test_a_fleet_that_fails_to_wake_says_why():
    world = at_zero(SLEEPS)
    world.refusal = "exceeded quota"
    world.pool_replicas = {"prefill": 1, "decode": 1}
    world.run(10)
    assert world.reason("Available") == "CreateFailed"
    assert (
        health(Evidence(world.status, {"only": FleetView(asleep=True, workers=[])})).state
        == "Unavailable"
    )


def test_a_pool_that_is_pinned_at_zero_is_not_asleep():
    world = World(SLEEPS | {"decode": {"replicas": 0}}).settle()
    assert (world.status.holds("Available"), world.reason("Available")) == (False, "ScaledToZero")


def test_a_local_fleet_is_shown_as_asleep_until_a_request_waits():
    fleet = FleetView(asleep=True, workers=[])
    assert health(Evidence(answers={"only": fleet})).state == "Asleep"
    waking = fleet.model_copy(update={"requests": RequestCounts(queued=1)})
    assert health(Evidence(answers={"only": waking})).reason == "Waking"


def test_only_a_fleet_that_may_sleep_has_coordinators_that_depend_on_its_names():
    def spec(*changes):
        raw = {"model": {"name": "a"}}
        for change in changes:
            raw = merged(raw, change)
        return parse_spec(raw)

    def revision(*changes):
        return coordinator_revision(spec(*changes), "key")

    renamed, patient = {"model": {"name": "b"}}, {"autoscaling": {"wakeSeconds": 5}}
    assert revision() == revision(renamed, patient)
    assert len({revision(), *(revision(SLEEPS, change) for change in ({}, renamed, patient))}) == 4
    assert revision(SLEEPS) != revision(SLEEPS, {"model": {"maxContextTokens": 64}})
    environment = coordinator_environment("chat", spec(SLEEPS))
    assert environment["PDCLUSTER_SERVED_NAMES"] == "a,chat"
    assert environment["PDCLUSTER_WAKE_SECONDS"] == "600"
