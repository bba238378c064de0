"""Who is served, in what order, when more is asked of a fleet than it can do."""

from collections import Counter

import pytest

from pd_engine.coordinator import admission
from pd_engine.protocol.errors import Code
from pd_engine.protocol.sampling import Sampling
from pd_engine.protocol.tenant import ANYONE, Caller, Tenant
from tests.sim.coordinator import Client
from tests.sim.test_scenarios import Scenario

HEAVY, LIGHT, BATCH = Tenant("heavy", 3), Tenant("light"), Tenant("batch", priority=10)


class Busy(Scenario):
    def __init__(self, slots=4, queue=1000, **timeouts):
        pool = {"maxBatchRequests": slots, "kvCacheTokens": 1024}
        timeouts = {"queueSeconds": 30} | timeouts
        super().__init__(pool, pool, coordinator={"maxQueuedRequests": queue}, timeouts=timeouts)
        self.ended = []

    def send(self, tenant=ANYONE, choices=1, prompt=4, max_tokens=4, priority=None, body_bytes=0):
        """Each choice has a prompt of its own, as in a batch of completions."""
        name = f"{tenant.name}-{len(self.clients)}"
        caller = Caller(tenant, tenant.priority_of(priority), body_bytes)
        clients = [
            Client(
                f"{name}.{index}",
                [self.world.random.randrange(50) for _ in range(prompt)],
                Sampling(max_tokens=max_tokens),
                self.ended.append,
                caller,
                (name, index),
            )
            for index in range(choices)
        ]
        self.clients += clients
        self.coordinator.submit(*clients)
        return clients if choices > 1 else clients[0]

    def has_room(self, tenant, priority):
        return self.coordinator.core.admission.has_room(tenant, priority)


def codes(clients):
    return [getattr(client.ending, "code", client.ending) for client in clients]


@pytest.mark.parametrize(("prompt", "max_tokens"), [(4, 4), (20, 2), (2, 14)])
def test_two_floods_share_tokens_by_weight_whatever_their_requests_look_like(prompt, max_tokens):
    fleet = Busy()
    for _ in range(390):
        fleet.send(HEAVY)
    for _ in range(150):
        fleet.send(LIGHT, prompt=prompt, max_tokens=max_tokens)
    fleet.until(lambda: sum(client.caller.tenant is HEAVY for client in fleet.ended) >= 360)
    tokens = Counter()
    for client in fleet.clients[4:]:
        tokens[client.caller.tenant] += len(client.prompt + client.tokens) * bool(client.tokens)
    assert tokens[HEAVY] / tokens[LIGHT] == pytest.approx(3, rel=0.1)


def test_a_light_tenant_takes_the_next_free_place_and_its_idle_time_earns_no_more():
    fleet = Busy(slots=1)
    for _ in range(40):
        fleet.send(HEAVY)
    fleet.until(lambda: len(fleet.ended) >= 20)
    before = len(fleet.ended)
    for _ in range(4):
        fleet.send(LIGHT)
    fleet.until(lambda: len(fleet.ended) >= before + 10)
    order = "".join(client.name[0] for client in fleet.ended[before : before + 10])
    assert order.index("l") <= 1 and order.count("l") == 3 and "ll" not in order, order


def test_a_lower_priority_number_goes_first_but_never_below_the_tenants_own():
    fleet = Busy(slots=1)
    fleet.send(BATCH)
    cheat, later = fleet.send(BATCH, priority=-5), fleet.send(LIGHT, priority=3)
    normal, urgent = fleet.send(LIGHT), fleet.send(priority=-1)
    fleet.finish()
    assert fleet.ended[1:] == [urgent, normal, later, cheat]


def test_low_priority_uses_the_room_that_others_leave():
    fleet = Busy(slots=4)
    long = [fleet.send(HEAVY, max_tokens=200) for _ in range(3)]
    batch = [fleet.send(BATCH) for _ in range(5)]
    fleet.until(lambda: all(client.ending for client in batch))
    assert codes(batch + long) == ["length"] * 5 + [None] * 3


def test_a_full_queue_sheds_low_priority_first_and_then_the_tenant_over_its_share():
    fleet = Busy(slots=1, queue=8)
    running, *batch = (fleet.send(BATCH) for _ in range(3))
    light = [fleet.send(LIGHT) for _ in range(6)]
    assert [fleet.has_room(BATCH, 10), fleet.has_room(LIGHT, 0)] == [False, True]
    heavy = [fleet.send(HEAVY) for _ in range(8)]
    assert fleet.ended == [*batch[::-1], *light[:1:-1], *heavy[6:]]
    assert set(codes(fleet.ended)) == {Code.OVERLOADED}
    assert [fleet.has_room(tenant, 0) for tenant in (HEAVY, LIGHT, ANYONE)] == [False, False, True]
    fleet.finish()
    assert codes([running, *light[:2], *heavy[:6]]) == ["length"] * 9


def test_the_queue_is_also_full_when_its_requests_take_too_much_memory():
    fleet = Busy(slots=1)
    fleet.send(LIGHT)
    large = [fleet.send(HEAVY, body_bytes=admission.WAITING_BYTES // 10) for _ in range(3)]
    small = fleet.send(LIGHT)
    assert codes([*large, small]) == [None, None, Code.OVERLOADED, None]
    assert "MiB" in large[2].ending.message


def test_many_choices_neither_time_out_behind_each_other_nor_hold_up_another_client():
    fleet = Busy(slots=8, queue=4, queueSeconds=0.2)
    began = fleet.world.now
    choices = fleet.send(choices=200, max_tokens=10)
    other = fleet.send()
    fleet.until(lambda: other.ending)
    assert fleet.ended.index(other) <= 7, "it waited for a place of theirs"
    fleet.finish()
    assert fleet.world.now - began > 3 * 0.2
    assert set(codes([*choices, other])) == {"length"}


def test_requests_with_many_choices_take_turns():
    fleet = Busy(slots=4)
    fleet.send(choices=60)
    fleet.send(choices=60)
    other = fleet.send()
    fleet.until(lambda: other.ending)
    assert len(fleet.ended) <= 2 * 16 + 4
