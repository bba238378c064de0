"""Makes requests whose answers reveal a corrupted KV cache, and checks those answers.

An answer cannot be compared with that of an earlier run. In bfloat16, a different batch rounds
differently, which can flip a near tie and change every later token. Instead, the fleet scores the
prompt and the answer together as one prompt, on one worker, with no handoff and no cached prefix.
Each token of a right answer is then the most likely one at its position, apart from rounding.

An engine that scores no prompt generates the answer again, and is asked about each difference.
"""

import random
import secrets
from collections.abc import Iterator

from pd_operator.loadgen.client import Answer, Client
from pd_operator.loadgen.errors import BadRequestError
from pd_operator.loadgen.workload import ORDINARY_TOKENS, Body

_GREATEST_BIAS = 100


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
    try:
        return await _by_scoring(client, prompt, tokens, tolerance)
    except BadRequestError:
        return await _by_generating(client, prompt, tokens, tolerance)


async def _by_scoring(
    client: Client, prompt: list[int], tokens: list[int], tolerance: float
) -> str | None:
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


async def _by_generating(
    client: Client, prompt: list[int], tokens: list[int], tolerance: float
) -> str | None:
    """A token is within the tolerance exactly if a bias of that much makes it the model's choice."""
    common = {"model": client.model, "temperature": 0, "ignore_eos": True, "return_token_ids": True}

    async def after(known: int, count: int, **more: object) -> list[int]:
        question = {"prompt": prompt + tokens[:known], "max_tokens": count, **common, **more}
        reply = await client.call(
            "/v1/completions", question | {"cache_salt": secrets.token_hex(8)}
        )
        return list(reply["choices"][0]["token_ids"])

    known = 0
    while known < len(tokens):
        again = await after(known, len(tokens) - known)
        while again and again.pop(0) == tokens[known]:
            known += 1
        if known < len(tokens):
            bias = {str(tokens[known]): min(tolerance, _GREATEST_BIAS)}
            if await after(known, 1, logit_bias=bias) != [tokens[known]]:
                return f"token {known + 1} is over {tolerance:g} nats less likely than another"
            known += 1
    return None
