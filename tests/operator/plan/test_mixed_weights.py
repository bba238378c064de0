"""Workers of one spec that loaded different files."""

from tests.support.world import World


def test_two_whole_pairs_with_different_weights_are_a_fault_though_each_can_serve():
    world = World({"prefill": {"replicas": 2}, "decode": {"replicas": 2}})
    world.reconcile()
    for role in ("prefill", "decode"):
        world.engines[world.pods_of(role)[1].incarnation].fingerprint = "other"
    world.run(20)
    assert len(world.pairs()) == 2 and world.reason("Available") == "Serving"
    assert world.reason("Ready") == world.reason("Degraded") == "FingerprintMismatch"
    (event,) = [event for event in world.events if event.reason == "FingerprintMismatch"]
    assert "chat-prefill-0" in event.message and "chat-prefill-1 (other)" in event.message
    assert len(world.created) == 4
