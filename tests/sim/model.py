"""A stand-in for a model, whose KV shows which tokens it was computed from.

The KV of a position is a tag: a hash of the weights and of every token up to that position. The next
token follows from the last tag. So wrong KV is always noticed, and every worker gives the same answer.
"""

VOCABULARY = 50
GARBAGE = -1


def extend(tags, weights, tokens):
    for token in tokens:
        tags.append(hash((tags[-1] if tags else weights, token)))
    return tags


def next_token(tag, sampling):
    return hash((tag, sampling.seed, sampling.choice)) % VOCABULARY


def answer(weights, prompt, sampling):
    tags, tokens = extend([], weights, prompt), []
    while not tokens or not sampling.finish_reason(tokens[-1], len(tokens)):
        tokens.append(next_token(tags[-1], sampling))
        extend(tags, weights, tokens[-1:])
    return tokens
