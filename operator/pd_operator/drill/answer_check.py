"""Makes requests whose answers show a damaged KV cache, and tells a wrong answer from a right one.

Comparing with an earlier run is unsound: in bfloat16 another batch rounds otherwise, a near tie
flips, and all that follows differs. So the judge has the fleet score the prompt and the answer as
one prompt, in one worker, with no handoff and no cached prefix. Each token of a right answer is
the likeliest after those before it, give or take rounding.
"""

import random
import secrets
from collections.abc import Iterator

from pd_operator.loadgen.client import Answer, Client
from pd_operator.loadgen.workload import ORDINARY_TOKENS, Body


def probes(seed: object) -> Iterator[Body]:
    """Each prompt is a random series, then its start again. A trained model goes on copying with
    great confidence, and to do so it must read the series from the KV cache, block by block."""
    rng = random.Random(str(seed))
    while True:
        series = rng.sample(ORDINARY_TOKENS, rng.randrange(56, 73))
        yield {
            "prompt": series + series[:8],
            "max_tokens": 48,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }


async def why_wrong(client: Client, answer: Answer, tolerance: float) -> str | None:
    """Why the answer is wrong, if it is. What a failed request got before it failed counts too.

    `tolerance` is how far, in nats, a token's log-probability may lie below the likeliest one's.
    """
    prompt, tokens, wanted = answer.body["prompt"], answer.tokens, answer.body["max_tokens"]
    if answer.ok and len(tokens) != wanted:
        return f"it has {len(tokens)} tokens, not {wanted}"
    if not tokens:
        return None
    question = {
        "model": client.model,
        "prompt": prompt + tokens,
        "max_tokens": 1,
        "echo": True,
        "logprobs": 1,
        "cache_salt": secrets.token_hex(8),
    }
    scores = (await client.call("/v1/completions", question))["choices"][0]["logprobs"]
    for index in range(len(tokens)):
        position = len(prompt) + index
        shortfall = (
            max(scores["top_logprobs"][position].values()) - scores["token_logprobs"][position]
        )
        if not shortfall <= tolerance:
            return f"token {index + 1} is {shortfall:.2f} nats less likely than the model's choice"
    return None
