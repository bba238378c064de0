"""The one definition of /admin/fleet, read across releases."""

import json

import pytest

from pd_admin.fleet import MAX_MESSAGE_CHARACTERS, MAX_NAME_CHARACTERS, MAX_WARNINGS, FleetView

BLOCKS = {"total": 10, "free": 4, "cached": 3, "held": 2, "quarantined": 1}
WORKER_OF_0_1_0 = {
    "name": "chat-decode-0",
    "incarnation": "9f2c41d7",
    "role": "decode",
    "state": "Ready",
    "revision": "5d41ab",
    "transport": "Nixl",
    "tensorParallel": 2,
    "pipelineParallel": 1,
    "pid": 7,
    "rankPids": [8, 9],
    "pods": [{"name": "chat-decode-0-9f2c41d7-0", "node": "a", "gpus": ["0", "1"]}],
    "routes": 3,
    "blocks": BLOCKS,
    "hostBlocks": BLOCKS,
    "fingerprint": "c0ffee",
    "modelRevision": None,
    "servedNames": ["chat"],
    "device": "Cuda",
    "blockSize": 16,
    "waiting": 1,
    "busyRatio": 0.5,
    "lostSeconds": None,
    "lostReason": None,
}
FLEET_OF_0_1_0 = {
    "cluster": "chat",
    "pid": 6,
    "uptimeSeconds": 12.5,
    "draining": False,
    "canServe": True,
    "requests": {"queued": 1, "active": 3},
    "waiting": {"prefill": 1, "decode": 0},
    "workers": [WORKER_OF_0_1_0],
}


def read(**changes):
    answer = FLEET_OF_0_1_0 | {"workers": [WORKER_OF_0_1_0 | changes]}
    return FleetView.model_validate_json(json.dumps(answer))


def test_an_answer_of_the_first_release_is_written_back_with_only_new_fields_added():
    added = {"kernels": None, "warnings": [], "canSwitch": False, "assignment": 0}
    added |= dict.fromkeys(
        ("rejoined", "stage", "progress", "engine", "weightFormat", "speculation")
    )
    worker = WORKER_OF_0_1_0 | added
    assert read().model_dump() == FLEET_OF_0_1_0 | {
        "asleep": False,
        "dashboardPort": None,
        "load": None,
        "tenantsProblem": None,
        "tenants": [],
        "workers": [worker],
    }


def test_fields_states_and_reasons_of_a_later_release_are_tolerated():
    warning = {"reason": "Later", "message": "m", "since": 3}
    (worker,) = read(state="Switching", later={"a": 1}, warnings=[warning]).workers
    assert (worker.state, worker.warnings[0].reason) == ("Switching", "Later")


def test_a_workers_text_is_cut_to_its_limits_and_not_refused():
    text = "x" * 100_000
    (worker,) = read(kernels=text, warnings=[{"reason": text, "message": text}] * 50).workers
    assert len(worker.warnings) == MAX_WARNINGS
    assert len(worker.kernels) == len(worker.warnings[0].reason) == MAX_NAME_CHARACTERS
    assert worker.warnings[0].message == "x" * (MAX_MESSAGE_CHARACTERS - 1) + "…"


@pytest.mark.parametrize("body", [b"", b"<html>", b"{}", b'{"workers": [{}]}'])
def test_an_answer_that_is_no_fleet_is_not_taken_for_an_empty_one(body):
    with pytest.raises(ValueError, match="validation error"):
        FleetView.model_validate_json(body)
