"""A stand-in for a model, whose KV shows which tokens it was computed from.

The KV of a position is a tag: a hash of the weights and of every token up to that position. The next
token follows from the last tag. So wrong KV is always noticed, and every worker gives the same answer.
"""

VOCABULARY = 50
GARBAGE = -1
REPETITIVE_SEED = 3
"""Its answers have only two tokens, so an n-gram lookup is often right about them."""


def extend(tags, weights, tokens):
    for token in tokens:
        tags.append(hash((tags[-1] if tags else weights, token)))
    return tags


def next_token(tag, sampling):
    choices = 2 if sampling.seed == REPETITIVE_SEED else VOCABULARY
    return hash((tag, sampling.seed, sampling.choice)) % choices


def answer(weights, prompt, sampling):
    tags, tokens = extend([], weights, prompt), []
    while not tokens or not sampling.finish_reason(tokens[-1], len(tokens)):
        tokens.append(next_token(tags[-1], sampling))
        extend(tags, weights, tokens[-1:])
    return tokens
