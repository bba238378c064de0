"""Many imports at once over a link that is far too slow for them, on each transport."""

import time

import pytest

from pd_engine.protocol.messages import Chunk, Offer
from tests.support.fleet_faults import BLOCK, assert_right, new_prompt, tapped_fleet
from tests.support.fleet_waiting import until

pytestmark = pytest.mark.timers

IMPORTS, PROMPT_BLOCKS, TRANSFER_SECONDS = 64, 2, 2


@pytest.mark.parametrize("transport", ["Nixl", "Tcp"])
def test_64_imports_that_together_need_two_deadlines_all_succeed(transport):
    # While prefill's messages are paused, the coordinator can count a request there twice.
    room = {"max_batch_requests": 2 * IMPORTS, "kv_cache_tokens": 8192}
    with tapped_fleet(transport=transport, transfer_seconds=TRANSFER_SECONDS, **room) as fleet:
        # The link is fast at first, so the leader's estimate of its rate is wrong when it slows.
        assert_right(fleet, fleet.complete(new_prompt(400), 2))
        assert fleet.view(fleet.decode)["warnings"] == []
        from_prefill = fleet.prefill.tap.up
        size = IMPORTS * PROMPT_BLOCKS * from_prefill.seen(Offer)[0].block_bytes
        fleet.prefill.relays[0].down.slow(size / (2 * TRANSFER_SECONDS))

        from_prefill.log.clear()
        from_prefill.pause_at(Chunk)
        calls = [fleet.send(new_prompt(PROMPT_BLOCKS * BLOCK), 2) for _ in range(IMPORTS)]
        until(lambda: sum(bool(chunk.sample) for chunk in from_prefill.seen(Chunk)) == IMPORTS)
        started = time.monotonic()
        from_prefill.resume()
        answers = [call.result() for call in calls]

        assert [answer.code for answer in answers] == ["ok"] * IMPORTS
        assert time.monotonic() - started > 1.5 * TRANSFER_SECONDS
        for answer in answers:
            assert_right(fleet, answer)
        fleet.assert_settled()
        [warning] = fleet.view(fleet.decode)["warnings"]
        assert warning["reason"] == "SlowKvTransport"
        assert f"KV from worker {fleet.prefill.incarnation} arrives at" in warning["message"]
        assert fleet.decode.pods[0].log.count("SlowKvTransport: ") == 1
