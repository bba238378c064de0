"""What the long runs share: their size, their load, and a close look at a running fleet.

SOAK_SCALE=0.1 makes every run a tenth of its size. SOAK_SEED picks other requests and faults.
"""

import os
import random
from collections import Counter
from contextlib import asynccontextmanager

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from pd_operator.drill import snapshot
from pd_operator.loadgen.client import Client
from tests.support import reference
from tests.support.checkpoints import tiny_llama

SEED = int(os.environ.get("SOAK_SEED", 0))
PATIENCE_SECONDS = 120
INTERRUPTIBLE = {"UCX_TLS": "tcp"}
"""Over shared memory a read ends inside its call, where no fault can reach it."""


def scaled(size):
    return max(1, round(size * float(os.environ.get("SOAK_SCALE", 1))))


def requests(longest_prompt=300, output_tokens=range(1, 49)):
    """No two prompts are the same, but half of them start with part of one of a few prefixes."""
    chance = random.Random(SEED)
    prefixes = [reference.random_prompt(longest_prompt // 2, seed) for seed in range(24)]
    while True:
        own = reference.random_prompt(chance.randint(4, longest_prompt // 2), chance.random())
        shared = chance.choice(prefixes)[: chance.randrange(longest_prompt // 2)]
        yield {
            "prompt": shared + own if chance.random() < 0.5 else own,
            "max_tokens": chance.choice(output_tokens),
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }


def wrong(answers):
    """Those, whole or cut short, with a token that `transformers` would not have chosen."""
    import torch

    torch.set_num_threads(1)  # on so small a model, threads only wait for each other

    def is_right(answer):
        tokens = answer.tokens
        if answer.ok and len(tokens) != answer.body["max_tokens"]:
            return False
        if not tokens:
            return True
        rows = reference.logits(tiny_llama(), answer.body["prompt"] + tokens[:-1], last=len(tokens))
        return bool((rows.amax(-1) - rows[range(len(tokens)), tokens]).max() <= reference.TIE)

    return [answer for answer in answers if not is_right(answer)]


def tally(values):
    return ", ".join(f"{count} {value}" for value, count in Counter(values).most_common())


class Subject:
    """A fleet that `pdcluster up` runs."""

    def __init__(self, up, client, admin):
        self.client = client
        self.pid = up.process.pid
        self._up = up
        self._admin = admin

    async def until(self, condition, what):
        found = await snapshot.wait_for([self._admin], condition, PATIENCE_SECONDS)
        assert found, f"waited in vain until {what}: {await snapshot.take([self._admin])}"
        return found

    async def whole(self):
        return await self.until(lambda now: len(now.ready()) == 4, "all four workers were ready")

    async def idle(self):
        return await self.until(lambda now: now.idle, "no route and no block was held")

    def processes(self):
        """By pid. Only these are ever sent a signal."""
        root = psutil.Process(self.pid)
        return {process.pid: process for process in (root, *root.children(recursive=True))}

    def count(self, metric):
        """As the present coordinator has it."""
        text = httpx.get(f"{self._up.admin_url}/metrics", timeout=PATIENCE_SECONDS).text
        families = text_string_to_metric_families(text)
        return round(
            sum(s.value for f in families for s in f.samples if s.name == f"pdcluster_{metric}")
        )


@asynccontextmanager
async def subject(up):
    api = Client(up.url, patience_seconds=PATIENCE_SECONDS)
    async with api, Client(up.admin_url, patience_seconds=PATIENCE_SECONDS) as admin:
        fleet = Subject(up, api, admin)
        await fleet.whole()
        await api.choose_model()
        yield fleet
