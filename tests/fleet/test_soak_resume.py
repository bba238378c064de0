"""With retries on, workers die one after another and no client can tell."""

import asyncio
import random
from itertools import islice

import pytest

from pd_operator.drill.faults import Fault, Victim, inject_locally
from pd_operator.loadgen.arrivals import concurrently
from tests.support import soak
from tests.support.reference import TIE
from tests.support.up import Up

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

FAULTS, REQUESTS_PER_FAULT, STREAMS = soak.scaled(20), 50, 16
POOL = {"replicas": 2, "hostCacheTokens": 4096, "maxBatchTokens": 64}
SEEDED = {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
HARMS = [(fault, role) for fault in (Fault.KILL, Fault.FREEZE) for role in ("decode", "prefill")]


def bodies():
    """Every other one is sampled, from a seed of its own and with penalties that must carry over."""
    for number, body in enumerate(soak.requests(output_tokens=range(32, 97))):
        yield body | SEEDED | {"seed": number} if number % 2 else body


async def harmed(fleet, batch, fault, role, chance):
    """The batch's answers, with one fault in the middle of it."""
    retries = fleet.count("retries_total")
    load = asyncio.create_task(concurrently(fleet.client.stream, batch, STREAMS))
    await asyncio.sleep(chance.uniform(0, 0.3))
    now = await fleet.until(
        lambda now: load.done() or now.ready(role)[0].routes > 1, f"{role} was at work"
    )
    worker = now.ready(role)[0]
    async with inject_locally(Victim.worker(worker), fault, soak.PATIENCE_SECONDS):
        await fleet.until(lambda now: now.gave_up_on(worker), f"{worker.name} was lost")
    return await load, fleet.count("retries_total") - retries


async def is_undisturbed(fleet, answer, calm):
    """Equal to the calm run's, unless they part at a tie: one that the least nudge turns."""
    if answer.tokens != calm.tokens:
        parted = next((a for a, b in zip(answer.tokens, calm.tokens, strict=False) if a != b), None)
        if parted is None:
            return False
        calm = await fleet.client.stream(calm.body | {"logit_bias": {parted: TIE}})
    counts = [(one.usage["prompt_tokens"], one.output_tokens) for one in (answer, calm)]
    return (answer.tokens, answer.text, counts[0]) == (calm.tokens, calm.text, counts[1])


def test_every_request_outlives_its_workers_with_the_text_of_an_undisturbed_run(tmp_path):
    chance = random.Random(soak.SEED)
    planned = list(islice(bodies(), FAULTS * REQUESTS_PER_FAULT))

    async def run():
        async with soak.subject(up) as fleet:
            salted = [body | {"cache_salt": "calm"} for body in planned]
            calm = await concurrently(fleet.client.stream, salted, STREAMS)
            assert {one.code for one in calm} == {"ok"} and not fleet.count("retries_total")
            calm = {tuple(one.body["prompt"]): one for one in calm}

            answers, faults, resumed = [], [], []
            for number in range(FAULTS):
                fault, role = HARMS[number % len(HARMS)]
                batch = planned[number * REQUESTS_PER_FAULT :][:REQUESTS_PER_FAULT]
                its, retries = await harmed(fleet, batch, fault, role, chance)
                answers += its
                faults.append(f"{fault} {role}")
                resumed.append(retries)
                await fleet.whole()
            await fleet.idle()
            print(
                f"\nseed {soak.SEED}; {len(faults)} faults: {soak.tally(faults)}"
                f"\n{len(answers)} requests: {soak.tally(one.code for one in answers)}"
                f"\nrequests that each fault made resume: {resumed}"
            )
            assert [(one.code, one.message) for one in answers if not one.ok] == []
            assert sum(map(bool, resumed)) > FAULTS / 2
            pairs = [(one, calm[tuple(one.body["prompt"])]) for one in answers]
            changed = [one for one, its in pairs if not await is_undisturbed(fleet, one, its)]
            ties = sum(one.tokens != its.tokens for one, its in pairs) - len(changed)
            print(f"{len(changed)} differ from the undisturbed run; {ties} more parted at a tie")
            assert changed == []
            return answers

    spec = {"prefill": POOL, "decode": POOL, "routing": {"maxRetries": 2}}
    with Up(tmp_path, spec, env=soak.INTERRUPTIBLE) as up:
        answers = asyncio.run(run())
    assert soak.wrong([one for one in answers if "seed" not in one.body]) == []
