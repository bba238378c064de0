"""Workers that restart, drain, or do not belong."""

import time

import pytest

from pd_engine.protocol import messages as m
from tests.support.checkpoints import tiny_llama
from tests.support.fleet import Fleet
from tests.support.fleet_faults import (
    SMALL_POOLS,
    assert_ended,
    assert_right,
    assert_sound,
    new_prompt,
    scenario,
    steady_load,
    tapped_fleet,
)
from tests.support.fleet_waiting import until


@pytest.fixture(scope="module", params=["Nixl", pytest.param("Tcp", marks=pytest.mark.soak)])
def shared(request):
    with tapped_fleet(transport=request.param) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared):
    with scenario(shared):
        yield shared


@pytest.mark.parametrize("role", ["prefill", "decode", "coordinator"])
def test_a_role_restarts_under_load_with_the_same_name_and_ports(fleet, role):

    def serve_some():
        served = sum(answer.code == "ok" for answer in answers)
        until(lambda: sum(answer.code == "ok" for answer in answers) >= served + 6)

    with steady_load(fleet) as answers:
        serve_some()
        fleet.prefill.tap.down.pause_at(m.Release).wait()
        if role == "coordinator":
            fleet.coordinator.kill()
            fleet.start_coordinator()
        else:
            fleet.restart(getattr(fleet, role))
        fleet.heal()
        fleet.wait_ready()
        serve_some()
    failure = "broken" if role == "coordinator" else "worker_lost"
    assert any(answer.code == failure for answer in answers)
    for answer in answers:
        assert_ended(fleet, answer, "ok", failure, "kv_transfer_failed")
    listed = [each["name"] for each in fleet.status()["workers"]]
    assert listed.count("prefill-0") == listed.count("decode-0") == 1


def test_a_workers_death_leaves_another_workers_requests_alone(fleet):
    doomed = fleet.start_worker("decode")
    fleet.wait_ready()
    calls = [fleet.stall_transfer(), fleet.send(new_prompt(400), 8).wait_for_tokens(1)]
    [reserve] = doomed.tap.down.seen(m.Reserve)
    fleet.workers.pop(doomed.name).kill()
    fleet.wait_lost(doomed)
    fleet.heal()
    for call in calls:
        was_there = call.answer.prompt == reserve.data.prompt
        assert_ended(fleet, call.result(), "worker_lost" if was_there else "ok")


def test_workers_with_different_weights_never_pair(fleet):
    stranger = fleet.start_worker("decode", model=tiny_llama(seed=1))
    fleet.wait_ready(stranger)
    for answer in fleet.complete_all([new_prompt(100) for _ in range(8)], 8):
        assert_right(fleet, answer)

    fleet.decode.tap.refuse()
    fleet.decode.tap.reset()
    fleet.wait_lost(fleet.decode)
    assert (fleet.health(), fleet.status()["canServe"]) == (503, False)
    assert fleet.view(stranger)["fingerprint"] != fleet.view(fleet.prefill)["fingerprint"]
    waiting = fleet.send(new_prompt(100), 8)  # Only the stranger could decode it.
    until(lambda: fleet.status()["requests"]["queued"] == 1)
    fleet.heal()
    assert_right(fleet, waiting.result())
    assert not stranger.tap.down.seen(m.Introduce | m.Reserve | m.Generate)
    stranger.pods[0].terminate()
    assert fleet.workers.pop(stranger.name).pods[0].wait() == 0


def test_a_request_that_finds_only_different_weights_ends_after_queue_seconds():
    with Fleet(**SMALL_POOLS | {"transport": "Tcp", "queue_seconds": 1}) as fleet:
        fleet.wait_ready(
            fleet.start_worker("prefill"), fleet.start_worker("decode", model=tiny_llama(seed=1))
        )
        answer = fleet.send(new_prompt(100), 8).result()
        assert (answer.status, answer.code, answer.tokens) == (503, "no_capacity", [])
        assert "worker was ready within 1 s" in answer.error["message"]

        fleet.restart(fleet.decode, model=fleet.model)
        fleet.wait_ready()
        assert_sound(fleet)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_draining_worker_finishes_what_it_has_and_takes_no_more(fleet, role):
    """SIGTERM comes in mid-transfer. Even the loss of its `Goodbye` does not keep it."""
    worker = getattr(fleet, role)
    admitted = fleet.stall_transfer()
    goodbye = worker.tap.down.lose(m.Goodbye)
    worker.pods[0].terminate()
    until(lambda: fleet.view(worker)["state"] == "Draining")
    later = fleet.send(new_prompt(100), 8)
    until(lambda: fleet.status()["requests"]["queued"] == 1)
    assert worker.alive

    fleet.prefill.relays[0].heal()
    assert_right(fleet, admitted.result())
    assert worker.pods[0].wait() == 0
    assert goodbye.wait()
    assert not later.done
    fleet.restart(worker)
    assert_right(fleet, later.result())


def test_a_draining_coordinator_finishes_its_requests(fleet):
    call = fleet.stall_transfer()
    fleet.coordinator.terminate()
    until(lambda: fleet.status()["draining"])
    fleet.heal()
    assert_right(fleet, call.result())
    assert fleet.coordinator.wait() == 0
    fleet.start_coordinator()


@pytest.mark.parametrize("secret", ["a guess", ""])
def test_a_worker_without_the_secret_cannot_join(secret):
    with Fleet() as fleet:
        intruder = fleet.start_worker("decode", secret=secret)
        member = fleet.start_worker("prefill")
        until(lambda: "does it have the same secret?" in intruder.pods[0].log)
        until(lambda: fleet.view(member))
        assert fleet.view(intruder) is None


def stall_a_transfer_on_each_pair(fleet):
    """Returns two calls that share no worker, each with its workers by role."""
    lanes = [relay.down for worker in fleet.workers.values() for relay in worker.relays]
    for lane in lanes:
        lane.hold(after=50_000)
    calls = [fleet.send(new_prompt(400), 8).wait_for_tokens(1) for _ in lanes]
    until(lambda: all(lane.waiting for lane in lanes))
    places = [{} for _ in calls]
    for worker in fleet.workers.values():
        [message] = worker.tap.down.seen(m.Reserve | m.Prefill)
        index = [call.answer.prompt for call in calls].index(message.data.prompt)
        places[index][worker.settings["role"]] = worker
    return zip(calls, places, strict=True)


@pytest.mark.soak
def test_with_default_timeouts_a_lost_workers_requests_end_promptly_and_no_others():
    defaults = {"peer_seconds": None, "transfer_seconds": None}
    with tapped_fleet(prefill=[{}, {}], decode=[{}, {}], **defaults) as fleet:
        for fault, limit in [("freeze", 3 + 1), ("kill", 1)]:
            for role in ("prefill", "decode"):
                with scenario(fleet):
                    (call, workers), (bystander, _) = stall_a_transfer_on_each_pair(fleet)
                    started = time.monotonic()
                    getattr(workers[role], fault)()
                    call.result()
                    seconds = time.monotonic() - started
                    print(f"{fault} {role}: the request ended after {seconds:.3f} s")
                    assert not bystander.done
                    if fault == "kill":
                        workers["prefill"].relays[0].reset()
                    fleet.heal()
                    assert_ended(fleet, call.answer, "worker_lost")
                    assert seconds < limit
                    assert_right(fleet, bystander.result())
                    if fault == "kill":
                        fleet.restart(workers[role])
