"""The main job: a prefill and a decode worker on one device, through HTTP, over each transport.

In bfloat16 the same text gets slightly different logits in different batches, so two right answers
can part at a near tie and never meet again. Answers are therefore not compared with each other. One
worker scores each answer, and every token must be that worker's own choice, or tie with it.
"""

import asyncio
import itertools
import signal
import statistics
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from functools import partial

from pd_engine.doctor.check import Check, Context, failed, guarded, ok, warning
from pd_engine.doctor.local_fleet import Answer, Json, LocalFleet, local_fleet
from pd_engine.doctor.seeded_model import TIE, random_prompt, seeded_model
from pd_engine.doctor.workload import Workload, against_target, workload_for
from pd_engine.protocol.errors import Code, WarningReason

HANDOFF_TARGET = 0.05

_NEW_TOKENS = 24
_TIMED_HANDOFFS = 3
_CLIENTS = 8
_TCP_LAYERS = 4
_QUEUE_SECONDS = 5
_ENDING_SECONDS = 20
"""After a fault, a request waits at most `peerSeconds`, which is 3, and then `_QUEUE_SECONDS`."""
_FAULT_ENDINGS = {
    Code.WORKER_LOST,
    Code.KV_TRANSFER_FAILED,
    Code.KV_TRANSFER_TIMEOUT,
    Code.NO_CAPACITY,
}


def checks(context: Context) -> Iterator[Check]:
    # If the first fleet never becomes Ready, the second must still have time to.
    sooner = replace(context, deadline=context.deadline - context.seconds_left() / 4)
    for transport, own in [("Nixl", sooner), ("Tcp", context)]:
        yield from guarded(transport, partial(_as_they_come, _checks_over(transport, own)))


def _as_they_come(made: AsyncGenerator[Check, None]) -> Iterator[Check]:
    async def following() -> Check | None:
        return await anext(made, None)

    with asyncio.Runner() as runner:
        while check := runner.run(following()):
            yield check


async def _checks_over(transport: str, context: Context) -> AsyncGenerator[Check, None]:
    workload = workload_for(context)
    if transport == "Tcp":
        # Three more starts of the whole model would take a minute, and show nothing new about TCP.
        workload = workload.with_at_most(_TCP_LAYERS)
    settings = {
        "model": seeded_model(context, workload.config),
        "transport": transport,
        "kv_cache_tokens": max(2 * workload.prefill_tokens, 8192),
        "queue_seconds": _QUEUE_SECONDS,
    }
    async with local_fleet(context, **settings) as fleet:
        started = time.monotonic()
        fleet.start_worker("prefill")
        fleet.start_worker("decode")
        await fleet.ready()
        seconds = time.monotonic() - started
        found = f"both workers serve {workload.name} after {seconds:.0f} s"
        yield ok(f"{transport}, start", found, startSeconds=seconds)

        prompts = [random_prompt(workload.config, length) for length in workload.prompts]
        answers = await asyncio.gather(*(fleet.complete(p, _NEW_TOKENS) for p in prompts))
        handoff, long_answer = await _handoff(transport, context, fleet, workload)
        yield ok(f"{transport}, tokens", await _judge_tokens(fleet, [*answers, long_answer]))
        yield handoff
        for check in _worker_warnings(transport, await _settled(fleet)):
            yield check

        # Decode is killed last, since its answers can be judged without a replacement for it.
        for kill, role in itertools.product((False, True), ("prefill", "decode")):
            await fleet.ready()
            yield await _fault(transport, fleet, workload, role, kill)
            if (transport, role, kill) == ("Nixl", "prefill", True):
                # UCX keeps only the first source on a GPU mapped, so a later one may be slower.
                handoff, _ = await _handoff(transport, context, fleet, workload, replaced=True)
                yield handoff


async def _judge_tokens(fleet: LocalFleet, answers: list[Answer]) -> str:
    """Raises for a wrong token, and otherwise says how close the tokens are."""
    answers = [answer for answer in answers if answer.tokens]
    scored = [await fleet.shortfalls(answer) for answer in answers]
    for answer, shortfalls in zip(answers, scored, strict=True):
        for index, shortfall in enumerate(shortfalls):
            if not shortfall <= TIE:
                raise fleet.error(
                    f"token {index + 1} after a prompt of {len(answer.prompt)} is wrong: one worker "
                    f"prefers another by {shortfall:.2f} in logprob, and a tie is at most {TIE}"
                )
    every = [shortfall for shortfalls in scored for shortfall in shortfalls]
    same = every.count(0)
    ties = f", and the rest tie with it within {max(every):.2f}" if same < len(every) else ""
    return f"{same} of {len(every)} tokens are one worker's own choice{ties}"


def _worker_warnings(name: str, status: Json) -> Iterator[Check]:
    for worker in status["workers"]:
        for each in worker["warnings"]:
            found = f"the {worker['role']} worker warns of {each['reason']}: {each['message']}"
            if each["reason"] == WarningReason.KERNEL_FALLBACK:
                yield warning(f"{name}, kernels", found, "see the devices and kernels stages")
            else:
                yield warning(f"{name}, path", found, "see the transports stage")


async def _handoff(
    transport: str, context: Context, fleet: LocalFleet, workload: Workload, replaced: bool = False
) -> tuple[Check, Answer]:
    """The handoff is what a stream waits, after its first token, until decode may go on."""
    prefills, handoffs = [], []
    for seed in range(1 + _TIMED_HANDOFFS):
        prompt = random_prompt(workload.config, workload.prefill_tokens, seed + 100 * replaced)
        answer = await fleet.complete(prompt, _NEW_TOKENS)
        timeline = await fleet.admin(f"requests/{answer.request_id}")
        at = {event["event"]: event["seconds"] for event in timeline["events"]}
        prefills.append(at["first_token"] - at["prefilling"])
        handoffs.append(at["committed"] - at["first_token"])
    prefill, handoff = statistics.median(prefills[1:]), statistics.median(handoffs[1:])
    name = f"{transport}, handoff" + " from a replacement" * replaced
    share = handoff / prefill
    found = (
        f"it takes {1e3 * handoff:.1f} ms, which is {share:.1%} of the {1e3 * prefill:.1f} ms "
        f"that the prefill of {workload.prefill_tokens} tokens takes"
    )
    figures = {"handoffSeconds": handoff, "prefillSeconds": prefill, "shareOfPrefill": share}
    if transport == "Tcp":  # It passes through host memory, so the target is not for it.
        return ok(name, found, **figures), answer
    target, remedy = f"under {HANDOFF_TARGET:.0%}", "see NIXL's path in the transports stage"
    met = share < HANDOFF_TARGET
    return against_target(context, name, found, target, met, remedy, **figures), answer


async def _fault(
    transport: str, fleet: LocalFleet, workload: Workload, role: str, kill: bool
) -> Check:
    name = f"{transport}, {role} is {'killed' if kill else 'frozen'}"
    answers, seconds = await _interrupt_load(fleet, workload, role, kill)
    hit = [answer for answer in answers if answer.endings != ["length"]]
    for answer in hit:
        if len(answer.endings) != 1 or answer.endings[0] not in _FAULT_ENDINGS:
            endings = " and ".join(answer.endings) or "nothing"
            raise fleet.error(f"{name}: a request ended with {endings}: {answer.message}")

    if not kill:
        fleet.processes[role].send_signal(signal.SIGCONT)
    elif role == "prefill":
        fleet.start_worker(role)
    if role in fleet.processes:
        await fleet.ready()
        prompt = random_prompt(workload.config, workload.prompts[-1], seed=1)
        answers.append(await fleet.complete(prompt, _NEW_TOKENS))
    tokens = await _judge_tokens(fleet, answers)
    await _settled(fleet)
    if not hit:
        return failed(
            name, "no request noticed the fault", "run the stage again on an idle machine"
        )
    found = (
        f"{len(hit)} request(s) failed, each once and within {seconds:.1f} s; {tokens}; "
        "no block leaked"
    )
    return ok(name, found, endingSeconds=seconds, failedRequests=len(hit))


async def _interrupt_load(
    fleet: LocalFleet, workload: Workload, role: str, kill: bool
) -> tuple[list[Answer], float]:
    """Returns each client's last two answers, and how long after the fault the last one ended."""
    stop, warm = asyncio.Event(), asyncio.Event()

    async def client(number: int) -> list[Answer]:
        answers: list[Answer] = []
        prompt = random_prompt(workload.config, 100 + 37 * number)
        while not stop.is_set() and all(answer.endings == ["length"] for answer in answers):
            answers.append(await fleet.stream(prompt, _NEW_TOKENS + 5 * number))
            warm.set()
        return answers[-2:]

    clients = asyncio.gather(*map(client, range(_CLIENTS)))
    try:
        await fleet.until(lambda _: warm.is_set(), "a request was answered", _ENDING_SECONDS)
        # A worker that is to be killed is stopped first, so that it surely holds requests then.
        fleet.processes[role].send_signal(signal.SIGSTOP)
        began = time.monotonic()
        await fleet.until(
            lambda status: clients.done() or fleet.view(status, role)["routes"] >= _CLIENTS // 2,
            f"the {role} worker held requests",
            _ENDING_SECONDS,
        )
        stop.set()
        if kill:
            fleet.kill(role)
        await fleet.until(lambda _: clients.done(), "every request had ended", _ENDING_SECONDS)
    finally:
        clients.cancel()
    answers = [answer for last_two in clients.result() for answer in last_two]
    return answers, max(answer.ended_at for answer in answers) - began


async def _settled(fleet: LocalFleet) -> Json:
    def holds_nothing(status: Json) -> bool:
        workers = [fleet.view(status, role) for role in fleet.processes if role != "coordinator"]
        return not any(status["requests"].values()) and all(
            worker.get("state") == "Ready"
            and not worker["routes"]
            and worker["blocks"]["free"] + worker["blocks"]["cached"] == worker["blocks"]["total"]
            for worker in workers
        )

    return await fleet.until(holds_nothing, "every block was released", _ENDING_SECONDS)
