"""Makes requests whose answers reveal a corrupted KV cache, and checks those answers.

An answer cannot be compared with that of an earlier run. In bfloat16, a different batch rounds
differently, which can flip a near tie and change every later token. Instead, the fleet scores the
prompt and the answer together as one prompt, on one worker, with no handoff and no cached prefix.
Each token of a right answer is then the most likely one at its position, apart from rounding.
"""

import random
import secrets
from collections.abc import Iterator

from pd_operator.loadgen.client import Answer, Client
from pd_operator.loadgen.workload import ORDINARY_TOKENS, Body


def probes(seed: object) -> Iterator[Body]:
    """Yields requests whose prompt is a random series of tokens followed by its own beginning.

    A trained model continues by copying the series with great confidence, and to do so it must read
    every block of the KV cache.
    """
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
    """Returns why the answer is wrong, or None. The tokens of a failed request are checked too.

    `tolerance` is how far, in nats, a token's log-probability may lie below the most likely
    token's.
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
