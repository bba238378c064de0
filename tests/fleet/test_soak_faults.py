"""Thousands of requests and a hundred random faults, on real processes with both caches on."""

import asyncio
import random
import signal
import time
from collections import defaultdict
from contextlib import suppress
from itertools import takewhile

import psutil
import pytest

from pd_operator.loadgen.arrivals import concurrently
from tests.support import soak
from tests.support.up import Up

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

REQUESTS, FAULTS = soak.scaled(5000), soak.scaled(100)
POOL_TOKENS = 1536
POOL = {"replicas": 2, "kvCacheTokens": POOL_TOKENS, "hostCacheTokens": 4096, "maxBatchTokens": 64}
TIMEOUTS = {"peerSeconds": 1, "transferSeconds": 0.7, "replaceSeconds": 6, "queueSeconds": 30}
SHORT, LONG, FOR_GOOD = (0.05, 0.6), (1.2, 2.5), (8, 9)
"""Freezes, in seconds: within `peerSeconds`, beyond it, and beyond `replaceSeconds`."""

MENU = {
    # name: (weight, whom, the signal, or how long a freeze lasts)
    "short worker freeze": (16, "worker", SHORT),
    "long worker freeze": (28, "worker", LONG),
    "worker freeze until replaced": (2, "worker", FOR_GOOD),
    "short leader freeze": (8, "leader", SHORT),
    "long leader freeze": (4, "leader", LONG),
    "short rank freeze": (10, "ranks", SHORT),
    "long rank freeze": (4, "ranks", LONG),
    "short coordinator freeze": (4, "coordinator", SHORT),
    "long coordinator freeze": (6, "coordinator", LONG),
    "coordinator kill": (3, "coordinator", signal.SIGKILL),
    "leader kill": (6, "leader", signal.SIGKILL),
    "rank kill": (5, "ranks", signal.SIGKILL),
    "drain": (4, "leader", signal.SIGTERM),
}
HONEST_ENDINGS = {"ok", "worker_lost", "kv_transfer_failed", "kv_transfer_timeout", "no_capacity"}


def schedule(chance):
    """Coordinators are killed early, so that the last one lives long enough to show a leak."""
    deck = [name for name, (weight, _, _) in MENU.items() for _ in range(weight)]
    names = chance.sample(deck * (FAULTS // len(deck) + 1), FAULTS)
    late = [name for name in names if name != "coordinator kill"]
    for _ in range(len(names) - len(late)):
        late.insert(chance.randrange(FAULTS // 5 + 1), "coordinator kill")
    return late


class Run:
    def __init__(self, fleet):
        self.fleet = fleet
        self.answers, self.cancelled, self.fired = [], 0, []
        self.coordinator_deaths = []
        self.memory = defaultdict(list)
        self._chance = random.Random(soak.SEED)
        self._whims = random.Random(soak.SEED)

    async def go(self):
        def unfinished(_):
            return len(self.fired) < FAULTS or len(self.answers) < REQUESTS

        async with asyncio.TaskGroup() as group:
            group.create_task(concurrently(self._send, takewhile(unfinished, soak.requests()), 24))
            for name in schedule(self._chance):
                while len(self.answers) < len(self.fired) * REQUESTS / FAULTS:
                    await asyncio.sleep(0.05)
                await self._inject(name)
                self.fired.append(name)
                await asyncio.sleep(self._chance.uniform(0, 1))
                await self._weigh()

    async def _send(self, body):
        """One client in ten leaves early, at any stage."""
        stays = self._whims.uniform(0, 0.4) if self._whims.random() < 0.1 else None
        try:
            self.answers.append(await asyncio.wait_for(self.fleet.client.stream(body), stays))
        except TimeoutError:
            self.cancelled += 1

    async def _inject(self, name):
        _, whom, harm = MENU[name]
        role = self._chance.choice(["prefill", "decode"])
        survivable = harm is SHORT or (harm is LONG and whom in ("worker", "coordinator"))
        victims = await self._victims(whom, role, fatal=not survivable)
        if isinstance(harm, tuple):
            try:
                _signal(victims, signal.SIGSTOP)
                await asyncio.sleep(self._chance.uniform(*harm))
            finally:
                _signal(victims, signal.SIGCONT)
        else:
            _signal(victims, harm)
            if whom == "coordinator":
                self.coordinator_deaths.append(time.monotonic())

    async def _victims(self, whom, role, fatal):
        """A worker with work in hand. A fatal fault spares each pool's oldest, to watch its memory."""
        while True:
            now = await self.fleet.until(
                lambda now: len(now.ready(role)) > fatal and now.ready(role)[0].routes,
                f"{role} was at work",
            )
            processes = self.fleet.processes()
            workers = [w for w in now.ready(role) if {w.pid, *w.rank_pids} <= processes.keys()]
            if fatal:
                workers = sorted(workers, key=lambda w: processes[w.pid].create_time())[1:]
            if workers and now.fleets[0].pid in processes:
                leader, ranks = workers[0].pid, workers[0].rank_pids
                pids = {"coordinator": [now.fleets[0].pid], "leader": [leader], "ranks": ranks}
                return [processes[pid] for pid in pids.get(whom, [leader, *ranks])]

    async def _weigh(self):
        """Of workers, only the ready ones: one that is loading does grow."""
        now = await self.fleet.until(lambda _: True, "the coordinator answered")
        kinds = {self.fleet.pid: "up", now.fleets[0].pid: "coordinator"}
        for worker in now.ready():
            kinds |= {worker.pid: "leader"} | dict.fromkeys(worker.rank_pids, "rank")
        for pid, kind in kinds.items():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if resident := process.memory_info().rss:  # one that has just died has none
                    self.memory[process, kind].append(resident)

    def growth(self):
        """For each process that saw half of the faults: its memory midway and at last, in MB."""
        return [
            (kind, samples[len(samples) // 2] / 1e6, samples[-1] / 1e6)
            for (_, kind), samples in self.memory.items()
            if len(samples) > FAULTS / 2
        ]

    def is_honest(self, answer):
        if answer.code == "disconnected":
            return any(
                answer.sent_at - 1 < at < answer.ended_at + 1 for at in self.coordinator_deaths
            )
        return answer.code in HONEST_ENDINGS


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def test_random_faults_leave_no_hang_no_wrong_token_and_no_leak(tmp_path):
    async def soaked():
        async with soak.subject(up) as fleet:
            run = Run(fleet)
            await run.go()
            await fleet.whole()
            await fleet.idle()
            prompt = soak.reference.random_prompt(POOL_TOKENS - 40)
            largest = await fleet.client.stream(
                run.answers[0].body | {"prompt": prompt, "max_tokens": 8}
            )
            return run, largest, fleet.count("prefix_cache_hit_tokens_total")

    start = time.monotonic()
    spec = {"prefill": POOL, "decode": POOL, "timeouts": TIMEOUTS}
    with Up(tmp_path, spec, env=soak.INTERRUPTIBLE) as up:
        run, largest, cache_hits = asyncio.run(soaked())
        hosts = sum(worker["hostBlocks"]["cached"] for worker in up.workers())
        tracebacks = up.output.count("Traceback")
    wrong = soak.wrong([*run.answers, largest])
    growth = run.growth()
    print(
        f"\nseed {soak.SEED}, {time.monotonic() - start:.0f} s; the fleet's log is in {tmp_path}"
        f"\n{len(run.fired)} faults: {soak.tally(run.fired)}"
        f"\n{len(run.answers)} requests: {soak.tally(answer.code for answer in run.answers)}"
        f"; {run.cancelled} more were cancelled"
        f"\n{sum(len(answer.tokens) for answer in run.answers)} tokens; {len(wrong)} wrong answers"
        f"\n{cache_hits} prompt tokens came from a cache; {hosts} blocks are in host memory"
        f"\nMB, midway and at last: {', '.join(f'{k} {a:.0f} to {b:.0f}' for k, a, b in growth)}"
    )
    assert [(one.code, one.message) for one in run.answers if not run.is_honest(one)] == []
    assert wrong == []
    assert largest.ok
    assert tracebacks == 0
    assert cache_hits and hosts and any(answer.code == "worker_lost" for answer in run.answers)
    assert {kind for kind, _, _ in growth} == {"up", "coordinator", "leader", "rank"}
    assert [(kind, a, b) for kind, a, b in growth if b > 1.05 * a] == []
