"""Holds any way of finding the cutoffs of `top_k` and `top_p` to their definition."""

import random

import torch


def kept_by_definition(weights, top_k, top_p):
    ordered = sorted(weights, reverse=True)
    left = [weight for weight in ordered if weight >= ordered[top_k - 1]]
    wanted, so_far = top_p * sum(left), 0
    for lightest in left:
        so_far += lightest
        if top_p < 1 and so_far >= wanted:
            break
    return [weight >= lightest for weight in weights]


def check_cutoffs(cutoffs, size, count):
    choose, rows, limits = random.Random(size), [], []
    for _ in range(count):
        # Few powers of two: their sums are exact, and many of them tie.
        spread = choose.choice([0, 3, 11])
        choices = [2.0**-exponent for exponent in range(spread + 1)] + [0.0] * bool(spread)
        odds = [3**place for place in range(len(choices))]
        rows.append(choose.sample([1.0, *choose.choices(choices, odds, k=size - 1)], size))
        top_k = choose.choice([1, size, size, choose.randint(1, size)])
        limits.append((top_k, choose.choice([1e-9, 0.25, 0.5, 0.875, 1.0])))

    weights = torch.tensor(rows)
    kept = (weights >= cutoffs(weights, *torch.tensor(limits).T.contiguous())[:, None]).tolist()
    for row, limit, ours in zip(rows, limits, kept, strict=True):
        assert ours == kept_by_definition(row, *limit), limit
